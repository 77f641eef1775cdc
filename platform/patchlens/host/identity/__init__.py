"""The parts of a run's identity: text, reads from outside, modules, live objects and files."""


class Unknowable(Exception):
    """Something that decides the numbers cannot be fingerprinted. The message, if any, tells the user what."""
