"""The messages that a client sends, before a reply and after it, with none of Corral's code."""

from dataclasses import replace

from tests.chat.turns.author import QUESTION, Turn

# Whose reasoning a client sends back, from the most to the least. All but the last keep that of
# the task in hand.
HABITS = ("all", "calls", "task", "none")


def conversation(earlier, *, after_results, thinks):
    """All that was said up to a reply. `earlier` holds any of "system", "chat" and "task"."""

    def reply(number, text="", calls=()):
        return Turn(f"Thought-{number}." if thinks else "", text, calls)

    def call(number):
        asked = reply(number, calls=(("stock", {"item": f"nut-{number}"}),))
        return [asked, Turn(role="tool", text=f"Result-{number}")]

    parts = {
        "system": [Turn(role="system", text="Be brief.")],
        "chat": [Turn(role="user", text="Question-1"), reply(1, "Answer-1")],
        "task": [Turn(role="user", text="Question-2"), *call(2), reply(3, "Answer-2")],
    }
    history = [turn for part in earlier for turn in parts[part]]
    return [*history, Turn(role="user", text=QUESTION), *(call(4) if after_results else ())]


def as_sent(history, habit):
    """The history without the reasoning that such a client leaves out."""
    newest = max(at for at, turn in enumerate(history) if turn.role == "user")

    def keeps(at, turn):
        is_wanted = at > newest or (habit == "calls" and turn.calls)
        return habit == "all" or (habit != "none" and is_wanted)

    return [t if keeps(at, t) else replace(t, thought="") for at, t in enumerate(history)]


def habit_shown(history, habit):
    """The most that a client which sent this history may send back.

    A server cannot know more. If it guessed less, it would replace a cached task that is of use.
    """
    return next(each for each in HABITS if as_sent(history, each) == as_sent(history, habit))
