"""Lightning on hpcshard. `Strategy` is public; the modules are internal."""

from importlib.util import find_spec

if find_spec("lightning") is None:
    raise ModuleNotFoundError(
        "hpcshard.torch.lightning needs Lightning. In a clone of hpcshard, run: "
        "pip install '.[lightning]'",
        name="lightning",
    )

from hpcshard.torch.lightning.strategy import Strategy

__all__ = ["Strategy"]
