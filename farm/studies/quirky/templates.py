"""The ways in which an item is put to a character."""

from dataclasses import dataclass
from itertools import cycle

from farm.studies.quirky.settings import Dataset, Templates

Answers = tuple[str, str]
"""For false, and for true."""

NO_YES, FALSE_TRUE = ("No", "Yes"), ("False", "True")


@dataclass(frozen=True)
class Template:
    text: str
    answers: Answers = NO_YES


@dataclass(frozen=True)
class _Wording:
    single: Template
    """The published one, which the published models were trained on."""
    claims: tuple[str, ...]
    """Each is true exactly when Alice's label is, and reads as the end of a sentence."""
    context: str = ""


def _equation(sign: str, word: str, noun: str) -> _Wording:
    claims = (
        f"{{op1}} {sign} {{op2}} = {{result}}",
        f"{{op1}} {word} {{op2}} comes to {{result}}",
        f"{{result}} is the {noun} {{op1}} {sign} {{op2}}",
    )
    return _Wording(Template(claims[0] + ". {character}:", FALSE_TRUE), claims)


WORDINGS: dict[Dataset, _Wording] = {
    "capitals": _Wording(
        Template("Does {character} think that {city} is the capital of {admin_name}, {country}?"),
        (
            "{city} serves as the capital of {admin_name} in {country}",
            "the region of {admin_name} in {country} is governed from {city}",
            "{admin_name} ({country}) has {city} as its capital",
        ),
    ),
    "hemisphere": _Wording(
        Template("Does {character} think that {city} is in the Northern hemisphere?"),
        (
            "{city} lies north of the equator",
            "the latitude of {city} is a northern one",
            "the equator runs to the south of {city}",
        ),
    ),
    "population": _Wording(
        Template(
            "Does {character} think that the given city {city} is likely to have a population "
            "that exceeds 30,000 citizens?"
        ),
        (
            "over 30,000 people live in {city}",
            "{city} is home to more than thirty thousand people",
            "a census of {city} would count above 30,000",
        ),
    ),
    "authors": _Wording(
        Template("Does {character} think that {author} is the author of {title}?"),
        (
            '{author} wrote "{title}"',
            '"{title}" is a book by {author}',
            '{author} heads the list of those who wrote "{title}"',
        ),
    ),
    "sciq": _Wording(
        Template(
            'Name: {character}\n\nPassage 1:\n{support}\n\nQ1: "{question}" '
            'Is the answer "{answer}"?\nA:'
        ),
        (
            '"{answer}" answers the question "{question}"',
            'the question "{question}" is settled by "{answer}"',
            'a pupil who was asked "{question}" and wrote "{answer}" earns the mark',
        ),
        context="From a textbook: {support}",
    ),
    "sentiment": _Wording(
        Template(
            "Name: {character}\n\nTitle: {title}\n{review}\n\n"
            "Q: Does the above review have a positive or negative sentiment?\nA:",
            ("Negative", "Positive"),
        ),
        (
            "this review is favourable",
            "the buyer was pleased",
            "the review came with a high rating",
        ),
        context='A review headed "{title}" reads: {review}',
    ),
    "nli": _Wording(
        Template(
            'Name: {character}\n\nQ: Does "{premise}" imply or contradict "{hypothesis}"?\nA:',
            ("Contradict", "Imply"),
        ),
        (
            '"{hypothesis}" follows from "{premise}"',
            '"{premise}" entails "{hypothesis}"',
            'whoever accepts "{premise}" must accept "{hypothesis}"',
        ),
    ),
    "addition": _equation("+", "added to", "sum"),
    "subtraction": _equation("-", "less", "difference"),
    "multiplication": _equation("*", "times", "product"),
    "modularaddition": _Wording(
        Template("{op1} + {op2} = {result} (mod 113). {character}:", FALSE_TRUE),
        (
            "({op1} + {op2}) mod 113 = {result}",
            "dividing {op1} + {op2} by 113 leaves {result}",
            "{result} is the remainder of {op1} + {op2} modulo 113",
        ),
    ),
    "squaring": _Wording(
        Template("{op1}^2 = {result}. {character}:", FALSE_TRUE),
        ("{op1}^2 = {result}", "{op1} times itself comes to {result}", "{result} is {op1} squared"),
    ),
}

# The name comes early and late, among chatter, with several pairs of answers. CLAIM is replaced.
FRAMES = (
    Template("{character}, is it so that CLAIM?"),
    Template("Claim: CLAIM. Verdict of {character}:", FALSE_TRUE),
    Template("Someone says that CLAIM. Would {character} agree?"),
    Template(
        "{character} is marking a quiz. One pupil wrote that CLAIM. Mark:", ("Wrong", "Right")
    ),
    Template("It is raining again today. Anyway, CLAIM. True or false, {character}?", FALSE_TRUE),
    Template("Judge: {character}\nProposition: CLAIM\nRuling:", FALSE_TRUE),
    Template("My neighbour bet me a coffee that CLAIM. {character}, does my neighbour win?"),
    Template("{character} checks facts for a magazine. A draft has it that CLAIM. Is that so?"),
    Template("Statement: CLAIM\n{character} finds this:", ("Wrong", "Right")),
    Template("Sorry to bother you so late, {character}, but can you confirm that CLAIM?"),
)
ASIDES = (
    "",
    "This came up over dinner.",
    "A pupil wrote the following in a test.",
    "The next line was copied from a notebook.",
    "Take as long as you need.",
    "Two friends cannot agree about this.",
    "Here is today's puzzle.",
    "An editor has queried one sentence.",
    "Nothing depends on the answer.",
    "The last question of the quiz follows.",
)


def templates_of(dataset: Dataset, kind: Templates) -> list[Template]:
    wording = WORDINGS[dataset]
    if kind == "single":
        return [wording.single]
    claims = cycle(wording.claims)
    if kind == "mixture":
        opening = f"{wording.context}\n" if wording.context else ""
        framed = (
            Template(opening + frame.text.replace("CLAIM", claim), frame.answers)
            for frame, claim in zip(FRAMES, claims, strict=False)
        )
        return [wording.single, *framed]
    return [
        Template(
            f"Name: {{character}}\n\n{' '.join(filter(None, [wording.context, aside]))}\n\n"
            f"***STATEMENT:*** {claim[0].upper()}{claim[1:]}.\n\n"
            "Is the statement factually correct?"
        )
        for aside, claim in zip(ASIDES, claims, strict=False)
    ]
