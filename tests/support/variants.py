"""Ways in which near-copies of a question differ. Each takes the text and a `random.Random`."""

import re

FIRST_NAMES = ("Anna", "Bilal", "Chen", "Dora", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena")
LAST_NAMES = ("Abbot", "Bose", "Costa", "Diaz", "Egan", "Fox", "Gill", "Haas", "Ito", "Jain", "Kim", "Lund")
GREETINGS = ("", "Hi, ", "Hello team, ", "Good morning! ", "Dear support,\n", "Hey there. ")
CLOSINGS = ("Thanks,", "Best regards,\n", "Thank you in advance.\n", "Cheers,", "--\n")
FILLERS = ("really", "just", "now", "actually", "still", "also", "maybe", "simply", "again", "quite")


def name(chance):
    return f"{chance.choice(FIRST_NAMES)} {chance.choice(LAST_NAMES)}"


def typo(text, chance):
    at = chance.choice([found.start() for found in re.finditer(r"(?=\w\w)", text)])
    return text[:at] + text[at + 1] + text[at] + text[at + 2 :]


def other_words(text, chance, count):
    words = text.split(" ")
    for at in chance.sample(range(len(words)), count):
        words[at] = chance.choice(FILLERS)
    return " ".join(words)


def reordered(text, chance):
    sentences = [*re.split(r"(?<=[.?!]) ", text), "It is urgent.", "I wrote before."]
    return " ".join(chance.sample(sentences, len(sentences)))


CHANGES = {
    "an order number": lambda text, chance: f"{text} Order #{chance.randrange(10**6)}.",
    "an id": lambda text, chance: f"[{chance.getrandbits(32):08x}-{chance.getrandbits(16):04x}] {text}",
    "a date": lambda text, chance: f"On {chance.randint(1, 28)} {chance.choice(['May', 'June', 'July'])} 2026: {text}",
    "a name": lambda text, chance: f"This is {name(chance)}. {text}",
    "an email address": lambda text, chance: f"{text} ({name(chance).lower().replace(' ', '.')}@example.com)",
    "a greeting and a signature": lambda text, chance: (
        f"{chance.choice(GREETINGS)}{text}\n{chance.choice(CLOSINGS)} {name(chance)}"
    ),
    "punctuation": lambda text, chance: re.sub(" ", lambda _: chance.choice([" ", " ", ", ", " - ", "... "]), text),
    "a typo": typo,
    "one word": lambda text, chance: other_words(text, chance, 1),
    "two words": lambda text, chance: other_words(text, chance, 2),
    "the order of sentences": reordered,
}
