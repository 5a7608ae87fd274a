"""Opening a frozen model by its name."""

from functools import cache, lru_cache
from threading import Lock

from perstep.core.errors import needs_extras
from perstep.core.settings import FormatSettings, ModelSettings, warn_if_reward
from perstep.models.base import Model
from perstep.models.server import is_server

_opening = Lock()


def open_model(name: str, settings: FormatSettings | None = None) -> Model:
    """Return the model at a server's URL, or a frozen local one. Each is opened once."""
    chat_format = settings.format() if settings else FormatSettings()
    with _opening:
        return (_open_server if is_server(name) else _open_local)(name, chat_format)


@cache
def _open_server(url: str, chat_format: FormatSettings) -> Model:
    from perstep.models.server.client import connect
    from perstep.models.server.model import ServerModel

    return ServerModel(connect(url), chat_format=chat_format)


@lru_cache(maxsize=4)
def _open_local(name: str, chat_format: FormatSettings) -> Model:
    with needs_extras():
        from perstep.engine.core import Engine
        from perstep.models.local import LocalModel

    engine = Engine.load(ModelSettings(model=name, **chat_format.model_dump()))
    warn_if_reward(name, engine.readout)
    return LocalModel(engine)
