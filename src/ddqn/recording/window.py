"""A window that shows frames at a steady pace. It imports nothing slow, so that the want of a
display is told at once."""

import os
import sys
import time
from typing import TYPE_CHECKING

from ddqn.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    import pygame

LONGEST_WAIT = 0.02  # seconds between looks at the keyboard


class Closed(Exception):
    """The user has closed the window."""


def may_have_display() -> bool:
    return sys.platform != "linux" or bool(os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY"))


def require_display() -> None:
    cause = "neither DISPLAY nor WAYLAND_DISPLAY is set"
    if may_have_display():
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        import pygame

        try:
            pygame.display.init()
        except pygame.error as error:
            cause = str(error)
        else:
            # Where SDL reaches no display, it falls back on drivers that show nothing.
            if pygame.display.get_driver() not in ("dummy", "offscreen"):
                return
            pygame.display.quit()
            chosen = os.getenv("SDL_VIDEODRIVER")
            cause = f"SDL_VIDEODRIVER is {chosen}" if chosen else "the one named does not answer"
    raise UserError(
        f"watch needs a display, and {cause}. To write a file instead: "
        "ddqn record RUN_OR_MODEL --values --out play.gif"
    )


class Window:
    """It opens with the first frame, whose size it takes. `require_display` comes before."""

    def __init__(self, title: str) -> None:
        self._title, self._due = title, 0.0
        self._window: pygame.Window | None = None

    def show(self, frame: np.ndarray, seconds: float) -> None:
        """Show (height, width, 3) bytes for so long. Raises `Closed`."""
        import pygame

        self._wait()
        size = frame.shape[1], frame.shape[0]
        if self._window is None:
            pygame.display.init()  # an env that was closed meanwhile has shut pygame down
            # Not the display's own window, which an env may be drawing on.
            self._window = pygame.Window(self._title, size)
        picture = pygame.image.frombytes(frame.tobytes(), size, "RGB")
        self._window.get_surface().blit(picture, (0, 0))
        self._window.flip()
        # A frame that came late is not made up for by a rush.
        now = time.monotonic()
        self._due = (self._due if now - self._due < seconds else now) + seconds

    def finish(self) -> None:
        """Give the last frame its time."""
        self._wait()

    def close(self) -> None:
        if self._window is not None:
            self._window.destroy()

    def _wait(self) -> None:
        import pygame

        while self._window is not None:
            for event in pygame.event.get():
                is_escape = event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE
                if is_escape or event.type in (pygame.QUIT, pygame.WINDOWCLOSE):
                    raise Closed
            if (left := self._due - time.monotonic()) <= 0:
                return
            time.sleep(min(left, LONGEST_WAIT))
