"""`kvsift compress`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from kvsift.cli import options as shared
from kvsift.cli.terminal import say
from kvsift.errors import KvsiftError
from kvsift.eviction.mode import Mode
from kvsift.io.documents import SAVED_SUFFIX, read_documents
from kvsift.io.units import size

_OUTPUT_HELP = f"By default, the first file's name with {SAVED_SUFFIX} for its suffix."
_REPEAT_HELP = "The partrep that questions will use, so that its scores are saved too."


def compress(
    files: shared.Files,
    model: shared.Model,
    output: Annotated[Path | None, Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    policy: shared.Policy = None,
    budget: shared.Budget = None,
    chunk: shared.Chunk = None,
    hold: shared.Hold = False,
    renumber: shared.Renumber = False,
    cache_bits: shared.CacheBits = None,
    repeat: Annotated[str | None, Option(help=_REPEAT_HELP)] = None,
    thinking: shared.Thinking = None,
    template_args: shared.TemplateArgs = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    revision: shared.Revision = None,
    adapter: shared.Adapter = None,
    quantize: shared.Quantize = None,
) -> None:
    """Read files once, and save their cut cache for ask and chat."""
    templating = shared.templating(thinking, template_args)
    mode = Mode(chunk=chunk, hold=hold, renumber=renumber, cache_bits=cache_bits)
    text = read_documents(files)
    if output is None and files[0] == "-":
        raise KvsiftError("Standard input has no name to save under. Give --output.")
    output = output or Path(files[0]).with_suffix(SAVED_SUFFIX)

    from kvsift.cli.opening import Loading, plan_of, prefill_document
    from kvsift.reader.saved import require_writable

    require_writable(output)
    plan = plan_of(policy or "auto", budget, repeat, mode)
    loading = Loading(model, revision, adapter, quantize, device, dtype, **templating)
    document, checkpoint = prefill_document(text, plan, loading)
    document.as_saved(output, Loading.to_save(checkpoint)).write()
    stats = document.pipeline.engine.stats([document.sequence])
    say(
        f"Kept {stats.kept_tokens[0]:,.0f} of {stats.seen_tokens[0]:,} tokens: "
        f"{size(stats.cache_bytes)} of cache, against {size(stats.full_cache_bytes)} in full."
    )
    say(f"Wrote {output} ({size(output.stat().st_size)})")
