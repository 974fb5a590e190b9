"""The libraries that run a bundle's network. Each is imported only when it is chosen."""

from importlib import import_module

from oncontour_core.errors import UnusableModel
from oncontour_models.bundles.bundle import Bundle
from oncontour_models.inference.runtime import Runtime, RuntimeSettings


def load_runtime(bundle: Bundle, settings: RuntimeSettings) -> Runtime:
    """Load `bundle`'s network in the engine that `settings` names.

    Raises `UnusableModel` if the engine or the device is unavailable: there is no fallback.
    """
    try:
        runtime: Runtime = import_module(f"{__name__}.{settings.engine}").load_runtime(
            bundle, settings
        )
    except ImportError as error:
        extra = (
            "`train` extra" if settings.engine == "torchscript" else "`gpu` extra, on Python 3.14"
        )
        raise UnusableModel(
            f"The engine {settings.engine} needs the {extra}: {error}.", code="engine_not_installed"
        ) from error
    return runtime
