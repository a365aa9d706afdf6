const [view, layer, head, legend, scale, text, source] =
  ["view", "layer", "head", "legend", "scale", "text", "data"].map((id) => document.getElementById(id));
const data = JSON.parse(source.textContent);
const repeated = new Set(data.repeated);
const BLUE = "9 105 218", ORANGE = "219 109 40";

const unpacked = (layers) => layers.map((heads) => heads.map(atob));
const kept = unpacked(data.kept), base = data.base && unpacked(data.base);
const refined = data.refined && unpacked(data.refined);
const holds = (bits, token) => (bits.charCodeAt(token >> 3) >> (7 - (token & 7))) & 1;
const chosen = (list, menu) => list.filter((_, index) => menu.value === "" || index + 1 === +menu.value);
const chosenHeads = (layers) => chosen(layers, layer).flatMap((heads) => chosen(heads, head));

// Returns, for each piece of text, the share of the chosen heads that hold its tokens.
function shares(layers) {
  const heads = chosenHeads(layers);
  return data.spans.map(([start, stop]) => {
    let held = 0;
    for (const bits of heads) for (let token = start; token < stop; token++) held += holds(bits, token);
    return held / (heads.length * (stop - start) || 1);
  });
}

const views = {
  kept: () => [shares(kept), "The darker the blue, the more of the chosen heads keep it."],
  swapped() {
    const before = shares(base);
    const gains = shares(refined).map((share, index) => share - before[index]);
    return [gains, "Blue: GraphKV brought it in. Orange: GraphKV pushed it out."];
  },
  repeated: () => [
    data.spans.map(([start]) => +repeated.has(start)),
    `Blue: the ${repeated.size} tokens that PartRep would repeat.`,
  ],
};

function draw() {
  const [amounts, meaning] = views[view.value]();
  const largest = amounts.reduce((top, amount) => Math.max(top, Math.abs(amount)), 0) || 1;
  legend.textContent = meaning;
  const [low, bar, high] = scale.children, signed = view.value === "swapped";
  const top = `${Math.round(100 * largest)}% of heads`;
  const stops = [...(signed ? [`rgb(${ORANGE} / 0.6)`] : []), "#fff", `rgb(${BLUE} / 0.6)`];
  [low.textContent, high.textContent] = signed ? [`out of ${top}`, `into ${top}`] : ["0%", top];
  bar.style.background = `linear-gradient(to right, ${stops})`;
  scale.hidden = view.value === "repeated";
  layer.disabled = head.disabled = view.value === "repeated";
  amounts.forEach((amount, index) => {
    const piece = text.children[index], strength = (0.6 * Math.abs(amount)) / largest;
    piece.style.background = amount ? `rgb(${amount > 0 ? BLUE : ORANGE} / ${strength})` : "";
    piece.title = `Token ${data.spans[index][0]}: ${Math.round(100 * amount)}%`;
  });
}

for (const [menu, count] of [[layer, kept.length], [head, Math.max(...kept.map((l) => l.length))]]) {
  for (let number = 1; number <= count; number++) menu.add(new Option(number, number));
}
document.forms[0].addEventListener("change", draw);
draw();
