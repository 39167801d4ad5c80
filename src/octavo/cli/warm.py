"""`octavo warm`"""

import warnings
from typing import Annotated

import typer

import octavo
from octavo.cli import options
from octavo.cli.feeds import load_feeds
from octavo.cli.terminal import print_json, say, working
from octavo.units import counted


def warm(
    model: options.Model,
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="NAME",
            help="amx, avx512vnni, avxvnni, avx512, avx2, i8mm, neondot, generic or all, whether "
            "or not this processor runs it. May be repeated. Default: this processor's.",
        ),
    ] = None,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    as_json: options.Json = False,
) -> None:
    """Fill the code cache, so that the model's first start compiles nothing.

    The model runs once, which reaches any stages that depend on data.

    \b
    octavo warm model.octavo --target avx2 --target avx512vnni
    """
    from octavo.jit import cache, targets

    listed = [name for given in names or [targets.current().name] for name in given.split(",")]
    chosen = list(targets.TARGETS) if "all" in listed else list(dict.fromkeys(listed))
    for name in chosen:
        targets.named(name)
    folder, before = cache.writable_folder(), cache.compilations
    with working("Compiling"), octavo.InferenceSession(model) as session:
        try:
            session.run(None, load_feeds(session, inputs, dims))
        except octavo.OctavoError as error:
            if inputs or dims:
                raise
            warnings.warn(f"invented inputs do not run ({error}); give --inputs", stacklevel=1)
        for name in chosen:
            session.compile_for(name)
    compiled = cache.compilations - before
    if as_json:
        print_json({"folder": str(folder), "targets": chosen, "compiled": compiled})
    else:
        say(f"Compiled {counted(compiled, 'kernel')}; {folder} is warm for {', '.join(chosen)}")
