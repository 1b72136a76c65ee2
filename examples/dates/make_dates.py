"""Write dates.csv: dates as people write them, each with its ISO form."""

import calendar
import csv
from datetime import date, timedelta
from pathlib import Path
from random import Random

FORMS = {
    "easy": ("{month} {day}, {year}", "{day} {month} {year}"),
    "medium": ("the {ordinal} of {month}, {year}", "{weekday} {short} {day} {year}"),
    "hard": ("{day}-{short}-{year}", "{day}.{number}.{year}"),
}


def written(day: date, form: str) -> str:
    ending = "th" if 10 < day.day < 20 else {1: "st", 2: "nd", 3: "rd"}.get(day.day % 10, "th")
    return form.format(
        year=day.year,
        number=day.month,
        month=calendar.month_name[day.month],
        short=calendar.month_abbr[day.month],
        day=day.day,
        ordinal=f"{day.day}{ending}",
        weekday=calendar.day_abbr[day.weekday()],
    )


def main() -> None:
    rng = Random(0)
    with Path(__file__).with_name("dates.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["question", "answer", "difficulty"])
        for offset in rng.sample(range(30_000), 1500):
            day, difficulty = date(1950, 1, 1) + timedelta(offset), rng.choice(list(FORMS))
            writer.writerow([written(day, rng.choice(FORMS[difficulty])), day.isoformat(), difficulty])


if __name__ == "__main__":
    main()
