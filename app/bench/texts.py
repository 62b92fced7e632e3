"""Seeded prose for prompts. It is the same for every server, and new in every repetition."""

import re
from collections.abc import Iterator, Sequence
from random import Random
from string import Formatter
from typing import TypeVar

T = TypeVar("T")

_CHOICES = {
    "person": "Amara Okafor|Ben Lindgren|Carla Mendes|David Novak|Elena Rossi|Farid Khan|"
    "Grace Turner|Hiro Tanaka|Irene Walsh|Jonas Weber|Karen Silva|Leo Martin",
    "city": "Lisbon|Oslo|Denver|Nairobi|Osaka|Toronto|Leeds|Perth|Munich|Austin|Lima|Dublin",
    "team": "billing|logistics|support|repairs|purchasing|design|security|training|sales",
    "product": "bicycle|kettle|tent|printer|camera|desk lamp|backpack|radio|heater|telescope",
    "job": "nurse|carpenter|teacher|pilot|chemist|baker|architect|librarian|electrician",
    "day": "Monday|Tuesday|Wednesday|Thursday|Friday|Saturday",
    "month": "January|March|April|June|July|September|October|November",
    "few": "two|three|four|five|six|seven|eight|nine|ten|twelve",
    "fault": "a cracked case|a missing screw|a loose cable|water damage|a faded label|a bent frame",
    "topic": "ocean tides|the printing press|volcanoes|bird migration|the steam engine|vaccines|"
    "coral reefs|the Silk Road|glaciers|public libraries|solar power|honey bees|bridges|jazz|"
    "the water cycle|ancient Rome|earthquakes|photography|rain forests|the telephone",
    "reader": "a curious child|a college student|a retired engineer|a tourist|a new teacher",
}
_OPTIONS = {name: choices.split("|") for name, choices in _CHOICES.items()}

_SENTENCES = (
    "Orders placed before noon on {day} leave the {city} warehouse within {few} working days.",
    "A customer who reports {fault} may return the {product} without paying for postage.",
    "{person} leads the {team} team and approves any refund above the usual limit.",
    "Every {month}, the office in {city} closes for a week while the stock is counted.",
    "If a parcel has not moved for {few} days, ask {team} to open a claim with the carrier.",
    "The warranty on each {product} lasts {few} years and covers both parts and labor.",
    "New staff spend their first {few} weeks with {person}, listening to calls and taking notes.",
    "Never promise a delivery date until someone in {team} has confirmed it in writing.",
    "Last {month} a {job} from {city} wrote to praise the way her complaint was handled.",
    "Prices shown online include tax, although shipping to {city} is charged separately.",
    "When the phone lines are busy, callers can leave a message and expect an answer by {day}.",
    "Our supplier changed the design of the {product} after several buyers noticed {fault}.",
    "Gift cards stay valid for {few} years, but they cannot be exchanged for cash.",
    "Schools and charities receive a discount, which {person} reviews at the end of {month}.",
    "Please keep a friendly tone, even when the same question comes up {few} times in one call.",
    "A replacement {product} is sent only after the old one has been scanned at the depot.",
    "Heavy snow around {city} delayed many trucks, so drivers now start earlier in winter.",
    "Passwords must never be shared by email, not even with colleagues from {team}.",
    "At the {day} meeting, {person} proposed a shorter form for reporting lost items.",
    "Spare parts for the older {product} are kept on the top shelf behind the loading dock.",
    "Anyone who works late should lock the side gate and switch off the lights in the yard.",
    "Sales rose sharply in {month}, mostly because a popular {job} recommended us on the radio.",
    "Before closing a ticket, write down what went wrong and how it was finally solved.",
    "Large companies may pay by invoice, provided that they have traded for {few} years.",
    "The showroom in {city} offers free lessons on how to clean and store a {product}.",
    "Boxes that arrive with {fault} are photographed, sealed and set aside for inspection.",
    "We recycle all packaging, and the money this saves goes to a local exhibition on {topic}.",
    "According to {person}, most delays begin with an address that was typed in a hurry.",
    "Members collect points with each purchase and can spend them from the following {day}.",
    "Should the payment system fail, take the details on paper and tell {team} at once.",
    "A survey of recent visitors found that they value honest advice more than low prices.",
    "Batteries travel by road rather than by air, which adds about {few} days to the journey.",
)
_ESSAYS = (
    "Write a long, detailed essay about {topic} for {reader}.",
    "Explain {topic} in depth to {reader}, in at least {few} paragraphs.",
    "Tell a long story about a {job} from {city} who becomes fascinated by {topic}.",
    "Draft a full lecture on {topic} that a {job} could give in {city}.",
)
_QUESTIONS = (
    "My {product} arrived in {city} on {day} with {fault}. Explain in detail what I should do.",
    "I am a {job} and want to order {few} of each {product}. Describe all the steps for me.",
    "{person} told me to ask {team} about my {product}. Explain at length how they can help.",
    "I bought a {product} in {month} and have moved to {city}. Describe all of my options.",
)
# Length is estimated in words, single digits and single signs, and then scaled to SmolLM2's tokens.
_UNIT = re.compile(r"[^\W\d]+|\S")
_TOKENS_PER_UNIT = 1.025


def words() -> list[str]:
    """Every word that the prose is made of."""
    prose = " ".join([*_CHOICES.values(), *_SENTENCES, *_ESSAYS, *_QUESTIONS])
    return sorted(set(re.findall("[A-Za-z]+", prose)))


class Texts:
    """Draws documents, questions and other prompts from one seed."""

    def __init__(self, seed: str) -> None:
        self._random = Random(seed)
        self._asked: set[str] = set()

    def document(self, tokens: int) -> str:
        """Draw about this many tokens. A number comes first, so that no cache has the prefix."""
        text = f"Notice {self._random.randrange(10**5, 10**6)}."
        room = round(tokens / _TOKENS_PER_UNIT) - len(_UNIT.findall(text))
        sentences = self._sentences()
        while room > 0:
            sentence = next(sentences)
            size = len(_UNIT.findall(sentence))
            if size < 2 * room:
                text += f" {sentence}"
            room -= size
        return text

    def snippet(self) -> str:
        templates = self._random.sample(_SENTENCES, self._random.randint(1, 4))
        return " ".join(map(self._fill, templates))

    def similar_sentences(self, count: int) -> str:
        """Draw sentences that differ in only a few words, among which a model loses its place."""
        template = self._random.choice([text for text in _SENTENCES if text.count("{") >= 2])
        return " ".join(self._fill(template) for _ in range(count))

    def case(self, templates: Sequence[str]) -> list[str]:
        """Fill all the templates with the same facts, and shuffle them."""
        facts = {name: self._random.choice(options) for name, options in _OPTIONS.items()}
        return [text.format_map(facts) for text in self._random.sample(templates, len(templates))]

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return self._random.sample(items, len(items))

    def essay_request(self) -> str:
        return self._unasked(_ESSAYS)

    def question(self) -> str:
        return self._unasked(_QUESTIONS)

    def biography(self) -> str:
        return self._fill(
            f"{{person}}, {self._random.randint(21, 69)}, works as a {{job}} in {{city}} and "
            f"is a club member. The last order was for {self._random.randint(2, 9)} items."
        )

    def _unasked(self, templates: tuple[str, ...]) -> str:
        """Draw a new prompt, since a repeat would be cached. If none is left, number one."""
        for _ in range(10):
            if (text := self._fill(self._random.choice(templates))) not in self._asked:
                break
        else:
            text = f"Request {len(self._asked)}. {text}"
        self._asked.add(text)
        return text

    def _sentences(self) -> Iterator[str]:
        # No pattern comes back before all have been used, since repeats would flatter drafting.
        while True:
            yield from map(self._fill, self._random.sample(_SENTENCES, len(_SENTENCES)))

    def _fill(self, template: str) -> str:
        names = [name for _, name, _, _ in Formatter().parse(template) if name]
        return template.format_map({name: self._random.choice(_OPTIONS[name]) for name in names})
