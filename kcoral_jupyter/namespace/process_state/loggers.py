"""Read and set the configuration of `logging`: levels, and handlers for the screen and for files.

Filters, and handlers and formatters of other classes, stay as each side has them.
"""

import io
import logging
import sys
from typing import Any

from kcoral_jupyter import formatting

NOTICE = "notice"
"""In any row of settings, the key of a warning for the side that reads it. It is not sent."""
_OF_USERS = ("__main__", "logging.handlers")
_LOGGER = "logger "
_DEFAULT = (logging.NOTSET, True, False, ())
_Handler = tuple[str, int, tuple[str | None, str | None, str] | None]
"""A handler's destination and level, and its format, date format and style."""
_STYLES = {logging.PercentStyle: "%", logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}


def read(_: Any) -> dict[str, Any]:
    """Return the state of each logger that is configured."""
    everything: dict[str, Any] = {"": logging.root, **logging.root.manager.loggerDict}
    values: dict[str, Any] = {
        _LOGGER + name: state
        for name, each in everything.items()
        if isinstance(each, logging.Logger)
        and (each.level or each.handlers or each.disabled or not each.propagate)
        and (state := _state(each)) != _DEFAULT
    }
    values["off"] = logging.root.manager.disable
    values["names"] = dict(logging._levelToName)
    if custom := [name or "root" for name, each in everything.items() if _is_customised(each)]:
        values[NOTICE] = (
            f"A filter, formatter or handler of the logger {formatting.names(custom)} stays on its "
            "side. To have it on both, add it in a `%%kcoral --both` cell."
        )
    return values


def write(_: Any, values: dict[str, Any]) -> None:
    """Apply the values of `read` that have changed. None resets a logger."""
    if _LOGGER not in values:
        _write_root_alone(values)
    if "off" in values and values["off"] != logging.root.manager.disable:
        logging.disable(values["off"])
    for number, name in values.get("names", {}).items():
        logging.addLevelName(number, name)
    for key in (key for key in values if key.startswith(_LOGGER)):
        logger = logging.getLogger(key.removeprefix(_LOGGER))
        level, logger.propagate, logger.disabled, handlers = values[key] or _DEFAULT
        if level != logger.level:
            logger.setLevel(level)
        _set_handlers(logger, list(handlers))


def _state(logger: logging.Logger) -> tuple[int, bool, bool, tuple[_Handler, ...]]:
    handlers = tuple(filter(None, map(_describe, logger.handlers)))
    return logger.level, bool(logger.propagate), bool(logger.disabled), handlers


def _is_customised(logger: Any) -> bool:
    """Whether a logger has a part that does not travel, and that no library has given it."""
    if not isinstance(logger, logging.Logger) or not (logger.filters or logger.handlers):
        return False
    parts: list[Any] = [*logger.filters, *logger.handlers]
    for handler in logger.handlers:
        parts += *handler.filters, handler.formatter, vars(handler).get("stream")
    return any(
        type(each) in (logging.Filter, io.StringIO) or getattr(each, "__module__", "") in _OF_USERS
        for each in parts
    )


def _describe(handler: Any) -> _Handler | None:
    formatter = handler.formatter
    if handler.filters or (formatter and type(formatter) is not logging.Formatter):
        return None
    if type(handler) is logging.FileHandler:
        target = handler.baseFilename
    elif type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr):
        target = "stdout" if handler.stream is sys.stdout else "stderr"
    else:
        return None
    style = formatter and _STYLES.get(type(formatter._style), "%")
    return target, handler.level, formatter and (formatter._fmt, formatter.datefmt, style)


def _set_handlers(logger: logging.Logger, wanted: list[_Handler]) -> None:
    """Of two alike, the later is kept: a library that has just been imported refers to its own."""
    for handler in reversed(list(logger.handlers)):
        if not (found := _describe(handler)):
            continue
        alike = [each for each in wanted if each[0] == found[0]]
        if alike:
            wanted.remove(alike[-1])
            _configure(handler, alike[-1])
        else:
            logger.removeHandler(handler)
    for each in wanted:
        if each[0] in ("stdout", "stderr"):
            handler = logging.StreamHandler(getattr(sys, each[0]))
        else:
            handler = logging.FileHandler(each[0], encoding="utf-8", delay=True)
        _configure(handler, each)
        logger.addHandler(handler)


def _configure(handler: logging.Handler, wanted: _Handler) -> None:
    if _describe(handler) != wanted:
        _, level, layout = wanted
        handler.setLevel(level)
        handler.setFormatter(logging.Formatter(*layout) if layout else None)  # type: ignore[arg-type]


def _write_root_alone(values: dict[str, Any]) -> None:
    """Apply `level` and `screen`, which are all that a save of release 0.1.0 has of logging."""
    for stream, layout in values.get("screen", ()):
        text, date = layout or ("%(message)s", None)
        style: Any = "%" if "%(" in text else "{" if "{" in text else "$"
        logging.basicConfig(stream=getattr(sys, stream), format=text, datefmt=date, style=style)
    if "level" in values:
        logging.root.setLevel(values["level"])
