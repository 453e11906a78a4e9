"""Find the games that wait for FIRE: the source of `WAITS_FOR_FIRE` in ddqn/envs/atari.py.

A game waits if random play without FIRE neither ends it nor scores in ten minutes of game
time, while the same play does one of them once FIRE starts each life.
"""

import numpy as np
from ale_py import ALEInterface, LoggerMode, roms

from ddqn.envs.names import ATARI_57

STEPS = 9000


def moves_on(emulator: ALEInterface, press_fire: bool) -> bool:
    actions = emulator.getMinimalActionSet()
    fire = [action for action in actions if action.name == "FIRE"]
    others = [action for action in actions if "FIRE" not in action.name]
    rng, lives = np.random.default_rng(0), None
    emulator.reset_game()
    for _ in range(30):
        emulator.act(actions[0])
    for _ in range(STEPS):
        new_life, lives = emulator.lives() != lives, emulator.lives()
        action = fire[0] if press_fire and fire and new_life else others[rng.integers(len(others))]
        if sum(abs(emulator.act(action)) for _ in range(4)) or emulator.game_over():
            return True
    return False


if __name__ == "__main__":
    ALEInterface.setLoggerMode(LoggerMode.Error)
    for game in ATARI_57:
        emulator = ALEInterface()
        emulator.setFloat("repeat_action_probability", 0)
        emulator.setInt("random_seed", 0)
        emulator.loadROM(roms.get_rom_path(game))
        if not moves_on(emulator, press_fire=False):
            print(game, "waits for FIRE" if moves_on(emulator, True) else "stalls, FIRE or not")
