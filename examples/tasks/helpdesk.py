"""The tasks of the `feedback` pipeline: name the function that handles a customer's message.

No prompt lists the functions, so the untrained model never names one. The feedback lists them all, in an order that
has nothing to do with which is right.
"""

from random import Random
from typing import Any

MESSAGES = {
    "return_payment": [
        "I would like a refund for the {}.",
        "Give me my money back for this {}.",
        "Can you refund the {} that I returned?",
        "You charged me twice for one {}.",
    ],
    "track_parcel": [
        "Where is the {} that you sent?",
        "Can I track the delivery of my {}?",
        "The parcel with my {} is late.",
        "When does my {} arrive?",
    ],
    "repair_product": [
        "My {} needs a repair.",
        "Could somebody fix this {}?",
        "The {} broke after a week.",
        "Something is wrong with my {}.",
    ],
    "cancel_order": [
        "Please cancel the {}.",
        "I ordered a {} by mistake.",
        "Is it too late to cancel my {}?",
        "Do not send the {} after all.",
    ],
    "quote_price": [
        "What is your price for a {}?",
        "How much would a {} cost?",
        "Send me a quote for a new {}.",
        "Is the {} expensive?",
    ],
}
PRODUCTS = (
    "backpack bicycle blender camera clock cooker desk dishwasher drill drone dryer fan freezer fridge guitar hammock "
    "headset heater helmet jacket kayak kettle keyboard ladder lamp laptop mattress microphone microwave mirror mixer "
    "monitor mower phone piano printer projector radio router scanner scooter sofa speaker stove suitcase tablet "
    "telescope television tent toaster torch tractor trailer treadmill tripod trumpet violin wardrobe watch wheelchair"
).split()


def message(rng: Random) -> dict[str, Any]:
    function = rng.choice(list(MESSAGES))
    text = rng.choice(MESSAGES[function]).format(rng.choice(PRODUCTS))
    return {"question": f"Name the function for this message.\n{text}", "answer": function}


def names_the_function(completion: str, answer: str, question: str) -> tuple[float, str]:
    if completion.strip() == answer:
        return 1.0, ""
    functions = Random(question).sample(list(MESSAGES), len(MESSAGES))
    return 0.0, f"The functions are {', '.join(functions)}."
