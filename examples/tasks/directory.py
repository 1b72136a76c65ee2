"""Questions about people that only a directory can answer. Its facts are drawn anew for every task."""

from random import Random

NAMES = """
Aaron Adam Alan Albert Alex Alice Amanda Amy Andrew Angela Ann Anna Anthony Arthur Barbara Ben Betty Bill Bob Brian
Bruce Carl Carlos Carol Catherine Charles Chris Claire Dan Daniel David Dennis Diana Donald Dorothy Douglas Edward
Elena Eliza Ellen Emily Emma Eric Ethan Eve Frank Fred Gary George Grace Greg Hannah Harold Harry Helen Henry Ian
Isaac Jack Jacob James Jane Janet Jason Jeff Jennifer Jessica Jim Joan Joe John Jose Joseph Joshua Julia Karen Karl
Kate Keith Kevin Larry Laura Leo Lily Linda Lisa Louis Lucy Luke Margaret Maria Mark Martha Martin Mary Matt Max Maya
Michael Mike Nancy Neil Nick Noah Oliver Oscar Patrick Paul Peter Philip Rachel Ralph Rebecca Richard Robert Roger
Ruth Ryan Sam Sara Scott Simon Sophia Steve Susan Thomas Tim Tom Tony Victor Walter William
""".split()
VALUES = {
    "city": "Athens Berlin Boston Cairo Chicago Delhi Dublin Lima London Madrid Moscow Paris Rome Seoul Tokyo".split(),
    "job": "actor baker chef dentist doctor driver farmer judge lawyer nurse painter pilot poet singer teacher".split(),
    "pet": "cat crab dog duck frog goat horse lizard mouse parrot pig rabbit rat snake turtle".split(),
}
QUESTIONS = {
    "city": ["Where does {} live?", "In which city is the home of {}?", "Name the town that {} lives in."],
    "job": ["What does {} do for a living?", "What is the profession of {}?", "Name the work that {} does."],
    "pet": ["What animal does {} keep?", "Which creature belongs to {}?", "Name the animal that {} owns."],
}
RELATIONS = {"boss": ["{}'s boss", "the manager of {}"], "friend": ["{}'s friend", "the best friend of {}"]}


def look_up(facts: int, kind: str, name: str) -> str:
    """One fact of the directory that has the number `facts`."""
    if name not in NAMES:
        raise ValueError(f"nobody is called {name}")
    choices = VALUES.get(kind) or [other for other in NAMES if other != name]
    return Random(f"{facts} {kind} {name}").choice(choices)


def question(rng: Random) -> dict[str, object]:
    facts, kind, name = rng.randrange(10**9), rng.choice(list(QUESTIONS)), rng.choice(NAMES)
    who, category = name, "one call"
    if rng.random() < 0.6:
        relation = rng.choice(list(RELATIONS))
        who, category = rng.choice(RELATIONS[relation]).format(name), "two calls"
        name = look_up(facts, relation, name)
    asked = rng.choice(QUESTIONS[kind]).format(who)
    return {"question": asked, "answer": look_up(facts, kind, name), "category": category, "facts": facts}


class Directory:
    """Each public method but `reset` is a tool."""

    def reset(self, facts: int, **row: object) -> None:
        self._facts = facts

    def boss(self, name: str) -> str:
        """Who a person works for.

        Args:
            name: A first name.
        """
        return look_up(self._facts, "boss", name)

    def friend(self, name: str) -> str:
        """A person's friend.

        Args:
            name: A first name.
        """
        return look_up(self._facts, "friend", name)

    def city(self, name: str) -> str:
        """Where a person lives.

        Args:
            name: A first name.
        """
        return look_up(self._facts, "city", name)

    def job(self, name: str) -> str:
        """A person's work.

        Args:
            name: A first name.
        """
        return look_up(self._facts, "job", name)

    def pet(self, name: str) -> str:
        """A person's animal.

        Args:
            name: A first name.
        """
        return look_up(self._facts, "pet", name)


class ShuffledDirectory(Directory):
    """Answers from another task's facts. A model that really reads its tools falls to chance here."""

    def reset(self, facts: int, **row: object) -> None:
        self._facts = facts + 1
