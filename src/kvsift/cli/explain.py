"""`kvsift explain`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.report import require_eval_extra
from kvsift.cli.terminal import say
from kvsift.errors import KvsiftError
from kvsift.eviction.budget import DEFAULT_BUDGET
from kvsift.io.disk import require_folder, write_whole
from kvsift.io.text_files import read_text
from kvsift.repeat.methods import PartRep


def explain(
    file: Annotated[str, Argument(metavar="FILE", help="A text file, or - for standard input.")],
    question: Annotated[str, Argument(metavar="QUESTION")],
    model: shared.Model,
    output: Annotated[Path, Option("--output", "-o", help="The page.")] = Path("kept.html"),
    policy: Annotated[str | None, Option(help="As for ask.")] = None,
    budget: Annotated[str, Option(help="As for ask.")] = str(DEFAULT_BUDGET),
    layer: Annotated[int | None, Option(help="To plot, from 1; by default the middle.")] = None,
    head: Annotated[int, Option(help="The KV head to plot, from 1.")] = 1,
    repeat: Annotated[str, Option(help="partrep, with any options in brackets.")] = "partrep",
    tau: shared.Tau = None,
    selector: shared.Selector = None,
    gate: shared.GateName = None,
    window: shared.Window = None,
    cap: shared.Cap = None,
    thinking: shared.Thinking = None,
    template_args: shared.TemplateArgs = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    revision: shared.Revision = None,
    adapter: shared.Adapter = None,
    quantize: shared.Quantize = None,
) -> None:
    """Write a page of what is kept of a prompt, what GraphKV swaps, and what PartRep repeats."""
    require_eval_extra("explain")
    method = shared.method_of(repeat, cap, tau=tau, selector=selector, gate=gate, window=window)
    if not isinstance(method, PartRep):
        raise KvsiftError("Only partrep picks tokens, so explain takes no other repetition.")
    text = read_text(file)
    if output.is_dir() or (output.exists() and file != "-" and output.samefile(file)):
        raise KvsiftError(f"--output {output} is a folder, or the file to explain. Name a page.")
    require_folder(output.parent)

    from kvsift.cli.checks import check_method, check_policy, check_prompt
    from kvsift.evaluate import explanation
    from kvsift.eviction.policy import DEFAULT_POLICY, Policy
    from kvsift.gate.recipe import checked_layers
    from kvsift.models.prompts import user_message
    from kvsift.models.unwrap import unwrap
    from kvsift.report.explain_page import explain_page

    message = user_message(text, question)
    with shared.scorers_here():
        keeping = Policy.of(policy or DEFAULT_POLICY, budget)
    if keeping.scorer is None:
        raise KvsiftError("The policy full keeps everything, which leaves nothing to explain.")
    checkpoint = shared.open_checkpoint(
        model,
        revision=revision,
        adapter=adapter,
        quantize=quantize,
        device=device,
        dtype=dtype,
        **shared.templating(thinking, template_args),
    )
    (layer,) = checked_layers([] if layer is None else [layer], checkpoint.config)
    config = checkpoint.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if not 1 <= head <= heads:
        raise KvsiftError(f"The model has no KV head {head}: its KV heads are 1 to {heads}.")
    tokens = check_prompt(checkpoint, method, lambda prompts: prompts.turn([message]))
    check_method(checkpoint, method)
    check_policy(checkpoint, keeping)

    say(f"Loading {model}, to read {tokens:,} tokens")
    loaded, at = unwrap(checkpoint.load()), (layer - 1, head - 1)
    found = explanation.explain(loaded, checkpoint.prompts, message, keeping, method, at)
    heading = f"{model}, with {policy or DEFAULT_POLICY} at a budget of {budget}."
    write_whole(output, explain_page(found, at, heading))
    say(f"Wrote {output}")
