"""One headless Chromium for the process, whose pages reach nothing but what we hand them.

Playwright's objects belong to one event loop, so that runs on a thread of its own.
"""

import asyncio
import atexit
import os
import shutil
from collections.abc import Callable, Coroutine
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote, urlsplit

from perstep.core.errors import InputError, log, needs_extras
from perstep.core.threads import new_loop

T = TypeVar("T")
Site: TypeAlias = Callable[[str], str | Path | None]
"""A path to the text of a page, to a file, or to nothing."""

HOME = "http://site.invalid/"
PATIENCE = 10_000  # milliseconds

# Requests are answered by `_answer`. These stop what never passes there, such as WebRTC.
_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'"
_HTML = "text/html; charset=utf-8"
_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--disable-quic",
    "--disable-gpu",
    "--disable-partial-raster",  # or equal pages differ in a pixel here and there
]
_starting, _launching = Lock(), Lock()
_loop = cache(new_loop)


def call(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the browser's loop, and wait for it."""
    with _starting:
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(work, loop).result()


def open_page(site: Site, size: tuple[int, int], scripts: bool) -> Any:
    """Return a blank page in a context of its own, which the caller must close."""
    with _launching:
        launched = _browser()
    return call(_page(launched, site, size, scripts))


async def screenshot(page: Any) -> bytes:
    shot: bytes = await page.screenshot(animations="disabled")
    return shot


def files_in(folder: Path) -> Site:
    """Serve a folder, and nothing that lies outside it or that a link leads out to."""
    root = folder.resolve()

    def found(path: str) -> Path | None:
        try:
            file = (root / path).resolve()
            return file if file.is_relative_to(root) and file.is_file() else None
        except (OSError, ValueError):
            return None

    return found


@cache
def _browser() -> Any:
    with needs_extras():
        from playwright.async_api import Error, async_playwright

    driver = call(async_playwright().start())
    atexit.register(lambda: call(driver.stop()))
    found = (shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome"))
    program = next(filter(None, found), None)
    for sandboxed in (False,) if os.name == "posix" and not os.getuid() else (True, False):
        try:
            options = {"executable_path": program, "chromium_sandbox": sandboxed, "args": _FLAGS}
            launched = call(driver.chromium.launch(**options))  # type: ignore[arg-type]
        except Error as error:
            cause = error.message.partition("\n")[0]
            continue
        if not sandboxed:
            log.warning("Chromium runs without its own sandbox, which cannot start for this user.")
        return launched
    raise InputError(
        f"cannot start Chromium: {cause:.200}. Install it, or run `playwright install chromium`"
    )


async def _page(chromium: Any, site: Site, size: tuple[int, int], scripts: bool) -> Any:
    context = await chromium.new_context(
        viewport={"width": size[0], "height": size[1]},
        java_script_enabled=scripts,
        service_workers="block",
        accept_downloads=False,
        reduced_motion="reduce",
        locale="en-US",
        timezone_id="UTC",
    )
    context.set_default_timeout(PATIENCE)
    await context.route("**/*", partial(_answer, site))
    return await context.new_page()


async def _answer(site: Site, route: Any, request: Any) -> None:
    found = site(unquote(urlsplit(request.url).path[1:])) if request.url.startswith(HOME) else None
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"}
    if found is None:  # with "no content", a link that leads out leaves the page as it is
        await route.fulfill(status=204 if request.is_navigation_request() else 404)
    elif isinstance(found, Path):
        is_bare = found.suffix == ".html" and b"charset" not in found.read_bytes()[:1024].lower()
        await route.fulfill(path=found, content_type=_HTML if is_bare else None, headers=headers)
    else:
        await route.fulfill(body=found, content_type=_HTML, headers=headers)
