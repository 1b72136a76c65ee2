"""A game for one player from TextArena (`pip install textarena`), as a text environment."""

from typing import Any

import textarena


class GuessTheNumber:
    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        # TextArena's wrappers repeat the whole game in every observation. The model has that in its context already.
        self.game = textarena.make("GuessTheNumber-v0-raw")
        self.game.reset(num_players=1, seed=seed)
        return self.news(), {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_over, _ = self.game.step(text)
        if not is_over:
            return self.news(), 0, False, False, {}
        rewards, info = self.game.close()
        return self.news(), rewards[0], True, False, {"correct": rewards[0] == 1, "feedback": info[0]["reason"]}

    def news(self) -> str:
        player, messages = self.game.get_observation()
        return "\n".join(message for sender, message, _ in messages if sender != player)
