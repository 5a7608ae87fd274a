"""The one-player and two-player games of TextArena."""

import random
import re
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from functools import partial
from typing import Any, ClassVar, Literal, Self

from perstep.core.errors import InputError, needs_extras
from perstep.core.loading import Location
from perstep.envs import hooks
from perstep.envs.adapters import games
from perstep.envs.adapters.episode_rng import EpisodeRNG
from perstep.envs.base import Result, Start, require_no_tasks, seed_of
from perstep.envs.replies import said, words
from perstep.models.loading import open_model

LOSS = -1
_GAME = -1  # as the sender of a message
_MOVE = r"\[[^\[\]\n]+\]"
_LISTED = re.compile(rf"^(?:Available|Valid) [Mm]oves: ((?:'?{_MOVE}'?[, ]*)+)$", re.MULTILINE)
_BOOKKEEPING = {"logs", "observations", "game_info", "step_info", "role_mapping"}


class Table:
    """A game in progress, and what each player has been shown of it. Its calls block."""

    def __init__(self, id_: str, kwargs: dict[str, Any], players: int, seed: int) -> None:
        with needs_extras():
            import textarena
        games.require_known(id_, textarena.envs.registration.ENV_REGISTRY, "TextArena")
        self.dice, self._views = EpisodeRNG(seed), dict[int, str]()
        with games.making(id_):
            self._env = self._game = self.dice.call(textarena.make, id_, **deepcopy(kwargs))
        if not isinstance(self._env, textarena.Wrapper):
            raise InputError(f"{id_} gives no text: use {id_.removesuffix('-raw')}")
        while isinstance(self._game, textarena.Wrapper):
            self._game = self._game.env
        try:
            with games.alone(id_):
                self.dice.call(self._env.reset, num_players=players, seed=seed)
            if self.state.num_players != players:
                raise ValueError(f"it is for {self.state.num_players} players")
        except (AssertionError, ValueError) as error:
            setup = (
                "with an opponent" if players == 2 else "without env.opponent or env.opponent_model"
            )
            raise InputError(f"{id_} cannot be played {setup}: {error}") from error

    @property
    def state(self) -> Any:
        return self._game.state

    def move(self, action: str) -> bool:
        """Make the move of the player whose turn it is, and return whether it was allowed."""
        player, errors = self.state.current_player_id, getattr(self.state, "error_count", 0)
        self.dice.call(self._env.step, action)
        is_warned = getattr(self.state, "error_count", 0) > errors
        return not (is_warned or self.state.game_info[player]["invalid_move"])

    def resign(self, player: int) -> float | None:
        """Return what a player gets for giving up. Alone, that may be credit for its progress."""
        if self.state.num_players == 1:
            for _ in range(self.state.error_allowance + 1):
                self.move("")
                if self.state.done:
                    return self.rewards().get(player)
        return LOSS

    def listed_moves(self, player: int) -> list[str] | None:
        """Return the moves that the game lists in its latest message to a player."""
        latest = [
            text for sender, text, _ in self.state.observations[player][-1:] if sender == _GAME
        ]
        lists = _LISTED.findall(latest[0]) if latest else []
        return list(dict.fromkeys(re.findall(_MOVE, lists[-1]))) if lists else None

    def view(self, player: int) -> str:
        """Return all that TextArena shows a player."""
        turn, self.state.current_player_id = self.state.current_player_id, player
        view: str = self.dice.call(self._env.get_observation)[1]
        self.state.current_player_id = turn
        return view

    def news(self, player: int) -> str:
        """Return what the view has gained. The player's own words are in its history already."""
        pending = self.state.observations[player]
        others = [m for m in pending if m[0] != player or m[2].name != "PLAYER_ACTION"]
        self.state.observations[player] = others or pending
        before, self._views[player] = self._views.get(player, ""), self.view(player)
        return self._views[player].removeprefix(before).strip() or self._views[player].strip()

    def facts(self) -> dict[str, Any]:
        """Return the game's attributes, without its record of what was said."""
        kept = {key: value for key, value in vars(self.state).items() if key not in _BOOKKEEPING}
        return {**vars(self._game), "state": kept}

    def rewards(self) -> dict[int, float]:
        return self.dice.call(self._env.close)[0] or {}


class TextArena:
    """A game, alone or against an opponent. The outcome is TextArena's reward for the agent."""

    defaults: ClassVar[dict[str, Any]] = {"max_steps": 100}

    def __init__(
        self,
        id: str,
        kwargs: dict[str, Any] | None = None,
        opponent: hooks.Hook | None = None,
        opponent_model: Location | None = None,
        player: Literal[0, 1] | None = None,
        choices: bool = True,
    ) -> None:
        if opponent and opponent_model:
            raise InputError("give env.opponent or env.opponent_model, not both")
        if player and not (opponent or opponent_model):
            raise InputError("env.player=1 needs env.opponent or env.opponent_model")
        self._id, self._kwargs, self._player, self._choices = id, kwargs or {}, player, choices
        self._players = 2 if opponent or opponent_model else 1
        builtin = {"random": f"{__name__}:random_move"}
        self._opponent = hooks.loaded(opponent, "opponent", builtin) if opponent else None
        self._chat = open_model(str(opponent_model)) if opponent_model else None

    def preflight(self, tasks: Sequence[Any]) -> None:
        require_no_tasks(tasks, "TextArena")
        table = Table(self._id, self._kwargs, self._players, 0)
        if self._opponent is random_move:
            random_move(table.view(table.state.current_player_id))

    async def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self._table = table = await _apart(Table, self._id, self._kwargs, self._players, seed)
        self._me = (seed if self._player is None else self._player) % self._players
        self._luck = random.Random(seed)
        await self._let_opponent_move()
        if table.state.done:
            raise RuntimeError(f"the game ended before the agent's first move: {self._reason()}")
        if sample := options.get("sample"):
            self._redraw(seed_of(seed, sample))
        observation, info = await _apart(self._look)
        reference = games.reference_in(table.facts() | (table.state.game_state or {}))
        return observation, info | {"player": self._me, "reference": reference}

    async def step(self, action: str) -> Result:
        is_valid = await _apart(self._table.move, said(action).text)
        await self._let_opponent_move()
        observation, info = await _apart(self._look)
        return observation, 0.0, self._table.state.done, False, info | {"valid": is_valid}

    async def wrap_up(self) -> dict[str, Any]:
        """A game that a limit ends is given up, or else stalling would beat losing."""
        return {"outcome": await _apart(self._table.resign, self._me)}

    def fork(self, seed: int) -> Self:
        twin = copy(self)
        twin._table = deepcopy(self._table)
        twin._redraw(seed)
        return twin

    def _redraw(self, seed: int) -> None:
        self._table.dice, self._luck = EpisodeRNG(seed), random.Random(seed)

    async def _let_opponent_move(self) -> None:
        table = self._table
        while not table.state.done and (player := table.state.current_player_id) != self._me:
            moves, seed = table.listed_moves(player), self._luck.getrandbits(31)
            view = await _apart(table.view, player)
            await _apart(table.move, await self._opponents_move(view, moves, seed))

    async def _opponents_move(self, view: str, moves: list[str] | None, seed: int) -> str:
        if self._chat:
            prompt = [{"role": "user", "content": view.strip()}]
            choices = moves if self._choices else None
            return words(await self._chat.reply(prompt, choices=choices, seed=seed, temperature=1))
        assert self._opponent
        if not isinstance(move := await _apart(EpisodeRNG(seed).call, self._opponent, view), str):
            raise TypeError(f"the opponent must return its move as text, not {move!r:.60}")
        return move

    def _look(self) -> tuple[str, dict[str, Any]]:
        table, me = self._table, self._me
        moves = table.listed_moves(me) if self._choices else None
        facts = table.facts()
        if self._players == 2 and self._opponent is not random_move:  # it reads all that was said
            facts["logs"] = table.state.logs
        news, info = table.news(me), {"state": games.fingerprint(facts), "choices": moves}
        if not table.state.done:
            return news, info
        ending = {"outcome": table.rewards().get(me), "feedback": self._reason()}
        if self._players == 2:
            ending["opponent_forfeited"] = table.state.game_info[1 - me]["invalid_move"]
        return news, info | ending

    def _reason(self) -> str | None:
        reason: str | None = self._table.state.game_info[self._me].get("reason")
        return reason


def random_move(view: str) -> str:
    """Return one of the moves that the game has listed last."""
    if not (lists := _LISTED.findall(view)):
        raise InputError("this game lists no moves for a random opponent: name a function or model")
    return str(random.choice(re.findall(_MOVE, lists[-1])))


async def _apart(function: Callable[..., Any], *args: Any) -> Any:
    return await hooks.call(partial(function, *args))
