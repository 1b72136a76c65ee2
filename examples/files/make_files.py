"""Write three small task files of different kinds: labels, a text format and JSON calls. All rows are made up."""

import csv
import json
from collections.abc import Callable
from pathlib import Path
from random import Random

ROWS = 480
GREETINGS = ("", "", "Hi, ", "Hello. ", "Good morning, ", "Urgent: ", "Sorry to bother you, but ")
ENDINGS = ("", "", " Thanks.", " Can you help?", " Please advise.", " This is the second time.", " What should I do?")
THINGS = "kettle lamp jacket backpack blender monitor chair tent router watch".split()
COMPLAINTS = {
    "billing": (
        "I was charged twice for the {thing}.",
        "the invoice for my {thing} shows the wrong amount.",
        "my discount code was not taken off the price of the {thing}.",
        "there is a fee on my card that I do not recognise.",
    ),
    "shipping": (
        "my {thing} has not arrived yet.",
        "the tracking page has shown no movement for {days} days.",
        "the courier left the {thing} at the wrong house.",
        "can the {thing} be delivered to my office instead?",
    ),
    "returns": (
        "I would like to send the {thing} back.",
        "the {thing} is the wrong colour, and I want to swap it.",
        "I changed my mind about the {thing} after {days} days.",
        "where do I get a label to post the {thing} back to you?",
    ),
    "account": (
        "I cannot sign in since {days} days ago.",
        "the link to reset my password never comes.",
        "I need to change the email address on my profile.",
        "please delete my profile and all of my data.",
    ),
    "repairs": (
        "my {thing} stopped working after {days} days.",
        "a part of the {thing} has snapped off.",
        "the {thing} makes a strange noise.",
        "is a crack in the {thing} covered by the warranty?",
    ),
}
FIRST_NAMES = "Ada Bruno Chloe Dmitri Elena Farid Grace Hugo Ines Jonas Keiko Liam Maya Noor Oscar Priya".split()
SURNAMES = "Abbott Baker Costa Dixon Evans Fischer Garcia Hansen Ito Jensen Khan Lopez Moreau Novak Okafor".split()
CITIES = "Paris Oslo Lima Cairo Tokyo Dublin Vienna Sydney Boston Madrid Nairobi Seoul Lisbon Prague".split()
CREDITS = (
    "{first} {last}, writing in {year} from {city}",
    "In {year}, {first} {last} published it in {city}.",
    "Printed in {city} in {year}. The author is {first} {last}.",
    "by {first} {last} ({city}, {year})",
)
REQUESTS = {
    "get_weather": ("What is the weather in {city}?", "Is it raining in {city}?", "Forecast for {city}, please."),
    "set_timer": ("Set a timer for {minutes} minutes.", "Tell me when {minutes} minutes are up."),
    "call_contact": ("Call {person}.", "Get {person} on the phone.", "Ring {person} for me."),
    "order_item": ("Order {count} of the {item}.", "I need a new {item}. Buy {count}."),
    "book_flight": ("Book a flight from {origin} to {city}.", "I want to fly to {city} from {origin}."),
}


def ticket(rng: Random) -> dict[str, str]:
    team = rng.choice(list(COMPLAINTS))
    complaint = rng.choice(COMPLAINTS[team]).format(thing=rng.choice(THINGS), days=rng.randint(2, 14))
    text = rng.choice(GREETINGS) + complaint + rng.choice(ENDINGS)
    return {"text": text[0].upper() + text[1:], "label": team}


def citation(rng: Random) -> dict[str, str]:
    first, last, city, year = rng.choice(FIRST_NAMES), rng.choice(SURNAMES), rng.choice(CITIES), rng.randint(1950, 2024)
    credit = rng.choice(CREDITS).format(first=first, last=last, city=city, year=year)
    return {"input": credit, "output": f"{last}, {first[0]}. ({year}). {city}."}


def call(rng: Random) -> dict[str, str]:
    name = rng.choice(list(REQUESTS))
    city, origin = rng.sample(CITIES, 2)
    person = f"{rng.choice(FIRST_NAMES)} {rng.choice(SURNAMES)}"
    values = {"origin": origin, "city": city, "minutes": rng.randint(2, 90), "person": person}
    values |= {"item": rng.choice(THINGS), "count": rng.randint(2, 9)}
    request = rng.choice(REQUESTS[name])
    arguments = {key: value for key, value in values.items() if f"{{{key}}}" in request}
    question = rng.choice(("", "", "Hey. ", "Quick one. ", "OK. ")) + request.format(**values)
    return {"prompt": question, "completion": json.dumps({"name": name, "arguments": arguments})}


def distinct(make: Callable[[Random], dict[str, str]]) -> list[dict[str, str]]:
    rng, rows = Random(0), dict[str, dict[str, str]]()
    while len(rows) < ROWS:
        row = make(rng)
        rows[next(iter(row.values()))] = row
    return list(rows.values())


def main() -> None:
    folder = Path(__file__).parent
    for name, rows in {"tickets.csv": distinct(ticket), "citations.csv": distinct(citation)}.items():
        with (folder / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    (folder / "calls.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in distinct(call)))


if __name__ == "__main__":
    main()
