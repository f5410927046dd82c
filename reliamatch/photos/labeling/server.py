"""The view as a page by itself, which Tornado serves to this machine alone."""

import asyncio
import json
import secrets
import threading
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from importlib import resources

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, HTTPError, RequestHandler

from reliamatch.errors import ReliaMatchError
from reliamatch.photos.labeling.session import Session

LOOPBACK = "127.0.0.1"
MAX_REQUEST_BYTES = 10**7
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'"
PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>reliamatch label</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body class="rm-page">
<script type="module" nonce="{nonce}">
{script}
async function post(request) {{
  const options = {{ method: "POST", body: JSON.stringify(request) }};
  const sent = await fetch(`ask${{location.search}}`, options).catch(() => null);
  if (sent?.ok) return sent.json();
  if (sent?.status === 500) return {{ error: "The server failed. Its terminal says why." }};
  return {{ error: "The server has stopped. Run `reliamatch label` again, and open the address that it prints." }};
}}
const {{ root }} = mount(document.body, post);
root.focus();
document.addEventListener("click", (event) => event.composedPath().includes(root) || root.focus());
</script>
</body>
</html>
"""


class Server:
    """Takes its port at once, so that one in use shows before the images are embedded. Port 0 is any free one."""

    def __init__(self, port: int = 0) -> None:
        try:
            self.sockets = bind_sockets(port, LOOPBACK)
        except OSError as error:
            raise ReliaMatchError(
                f"Could not listen on port {port}: {error.strerror}. Choose another --port."
            ) from error
        self.origin = f"http://{LOOPBACK}:{self.sockets[0].getsockname()[1]}"
        self.token = secrets.token_urlsafe(24)
        self.url = f"{self.origin}/?token={self.token}"
        self.ticket = ""
        self.stop: Callable[[], object] = lambda: None

    def open_browser(self) -> None:
        """Other users of the machine can read a browser's command line, so that gets a ticket which works only once."""
        self.ticket = secrets.token_urlsafe(24)
        threading.Thread(target=webbrowser.open, args=[f"{self.origin}/?token={self.ticket}"], daemon=True).start()

    def run(self, session: Session, ready: Callable[[], object] = lambda: None) -> None:
        """Serve until Ctrl+C, or until another thread calls `stop`."""
        with suppress(KeyboardInterrupt):
            asyncio.run(self._serve(session, ready))

    async def _serve(self, session: Session, ready: Callable[[], object]) -> None:
        routes = [("/", Page), ("/ask", Ask)]
        # Tornado's own log would print each address, and the token in it.
        application = Application(routes, server=self, session=session, log_function=lambda _: None)  # type: ignore[arg-type]
        server, stopped, loop = (
            HTTPServer(application, max_body_size=MAX_REQUEST_BYTES),
            asyncio.Event(),
            asyncio.get_running_loop(),
        )
        self.stop = lambda: loop.call_soon_threadsafe(stopped.set)
        server.add_sockets(self.sockets)
        try:
            ready()
            await stopped.wait()
        finally:
            server.stop()
            await server.close_all_connections()


class Guarded(RequestHandler):
    """No cookie stands in for the token, since a browser would send that to every other port of this machine."""

    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("Referrer-Policy", "no-referrer")
        self.set_header("X-Content-Type-Options", "nosniff")

    def prepare(self) -> None:
        server: Server = self.settings["server"]
        offered = self.request.query_arguments.get("token", [b""])[0]
        if server.ticket and secrets.compare_digest(offered, server.ticket.encode()):
            server.ticket = ""
            self.redirect(server.url)
        elif not secrets.compare_digest(offered, server.token.encode()):
            self.set_status(403)
            self.finish("Open the whole address that `reliamatch label` printed, with its token.")


class Page(Guarded):
    def get(self) -> None:
        nonce, folder = secrets.token_urlsafe(16), resources.files(__package__)
        style, script = ((folder / name).read_text(encoding="utf-8") for name in ("view.css", "view.js"))
        self.set_header("Content-Security-Policy", f"{POLICY}; script-src 'nonce-{nonce}'")
        self.write(PAGE.format(style=style, script=script, nonce=nonce))


class Ask(Guarded):
    async def post(self) -> None:
        try:
            message = json.loads(self.request.body)
        except ValueError, RecursionError:
            raise HTTPError(400) from None
        self.write(await asyncio.to_thread(self.settings["session"].answer, message))
