"""Seeds for the draws that stages make, the same whenever a run is repeated."""

from zlib import crc32

from perstep.core.episode import Episode, canonical


def episode_seed(episode: Episode, draw: int = 0) -> int:
    """Return a seed for a draw about an episode, whatever the run name that opens its id."""
    return crc32(repr([episode.seed, str(episode.id).split("/", 1)[-1], draw]).encode())


def prompt_seed(prompt: Episode, draw: int = 0) -> int:
    """Return a seed that depends on the prompt alone, so that it always gets the same answers."""
    return crc32(canonical([prompt.messages, draw]).encode(errors="surrogatepass"))


def random_place(episode: Episode) -> int:
    """Return the place of one of an episode's steps, drawn by its `episode_seed`."""
    return episode_seed(episode) % len(episode.steps)
