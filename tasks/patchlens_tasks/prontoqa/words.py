"""The vocabulary of generated problems, and the little grammar that they need."""

import re

NAMES = [
    "Alex",
    "Max",
    "Rex",
    "Sam",
    "Sally",
    "Stella",
    "Polly",
    "Fae",
    "Wren",
    "Tom",
    "Ben",
    "Anna",
    "Lucy",
    "Jack",
    "Kate",
    "Paul",
]
FICTIONAL = [
    "wumpus",
    "yumpus",
    "zumpus",
    "dumpus",
    "rompus",
    "numpus",
    "tumpus",
    "vumpus",
    "impus",
    "jompus",
    "gorpus",
    "shumpus",
    "lempus",
    "sterpus",
    "grimpus",
    "lorpus",
    "brimpus",
    "felpus",
    "kurpus",
    "hompus",
    "bompus",
    "timpus",
]
REAL = [
    "cat",
    "feline",
    "carnivore",
    "mammal",
    "vertebrate",
    "animal",
    "insect",
    "butterfly",
    "spider",
    "whale",
    "snake",
    "reptile",
    "bird",
    "dog",
    "rabbit",
    "integer",
    "number",
    "fraction",
    "tree",
    "flower",
    "plant",
    "rodent",
]
ADJECTIVES = [
    "red",
    "blue",
    "brown",
    "orange",
    "small",
    "large",
    "hot",
    "cold",
    "sweet",
    "sour",
    "bitter",
    "spicy",
    "happy",
    "angry",
    "shy",
    "kind",
    "mean",
    "bright",
    "dull",
    "wooden",
    "metallic",
    "floral",
    "earthy",
    "fruity",
    "opaque",
    "liquid",
    "loud",
    "slow",
    "fast",
    "nervous",
]
# Each noun is a kind of the next, and has the first adjective but not the second.
TRUE_CHAINS = [
    [tuple(link.split()) for link in chain.split(", ")]
    for chain in (
        "tabby striped scaly, cat furry feathered, feline clawed winged, carnivoran toothed leafy, "
        "mammal hairy metallic, vertebrate bony wooden, animal multicellular unicellular",
        "monarch orange furry, butterfly winged bony, lepidopteran scaly woody, insect segmented feathered, "
        "arthropod jointed leafy, invertebrate boneless metallic, animal alive unicellular",
        "mallard webbed furry, duck aquatic venomous, waterbird beaked woody, bird feathered hairy, "
        "vertebrate bony wooden, chordate bilateral leafy, animal alive metallic",
    )
]


def plural(noun: str) -> str:
    if re.search(r"(s|x|ch|sh)$", noun):
        return noun + "es"
    return re.sub(r"(?<=[^aeiou])y$", "ie", noun) + "s"


def singular(noun: str) -> str:
    for ending, replacement in ((r"ies$", "y"), (r"(?<=us|ss|ch|sh)es$|(?<=x)es$", ""), (r"(?<![us])s$", "")):
        if re.search(ending, noun):
            return re.sub(ending, replacement, noun)
    return noun


def capital(word: str) -> str:
    return word[:1].upper() + word[1:]


def forms(word: str) -> list[str]:
    """The ways in which a singular word can be written in a sentence."""
    return [word, plural(word), capital(word), capital(plural(word))]


def starts_with_vowel(word: str) -> bool:
    return word[:1].lower() in "aeiou"
