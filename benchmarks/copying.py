"""Counts the rare names that a model copies from a request into a tool call, in free generation."""

import json

import torch
import transformers

import logitsurgery

_TEXT = {"type": "string"}
_PARAMETERS = {"type": "object", "properties": {"customer": _TEXT, "product": _TEXT, "city": _TEXT}}
_FUNCTION = {"name": "place_order", "description": "Order a product for a customer in a city."}
TOOL = {
    "type": "function",
    "function": {**_FUNCTION, "parameters": {**_PARAMETERS, "required": [*_PARAMETERS["properties"]]}},
}
ORDERS = (
    ("Ingeborg Lindqvist", "thermostat", "Albuquerque"),
    ("Oluwaseun Adeyemi", "dehumidifier", "Chattanooga"),
    ("Siobhan Gallagher", "harmonica", "Saskatoon"),
    ("Ximena Quiroga", "colander", "Guadalajara"),
    ("Tomasz Kowalczyk", "stethoscope", "Milwaukee"),
    ("Priyanka Raman", "trampoline", "Ljubljana"),
    ("Hiroshi Nakamura", "kayak", "Reykjavik"),
    ("Fatima Haddad", "espresso grinder", "Marseille"),
    ("Dmitri Volkov", "chandelier", "Winnipeg"),
    ("Gwendolyn Fitzgerald", "wheelbarrow", "Tallahassee"),
    ("Mohammed Rahman", "telescope", "Rotterdam"),
    ("Beatrice Lombardi", "saxophone", "Cincinnati"),
    ("Cornelius Vandenberg", "hammock", "Johannesburg"),
    ("Nguyen Thanh", "projector", "Edinburgh"),
    ("Anneliese Hoffmann", "mattress", "Sacramento"),
    ("Rodrigo Figueroa", "carburetor", "Bratislava"),
)


@torch.no_grad()
def copied_values(folder):
    """How many of the 48 values come out as whole JSON strings, letter for letter."""
    model = logitsurgery.load_model(folder, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [
        [{"role": "user", "content": "Place an order for {}: one {}, delivered to {}.".format(*order)}]
        for order in ORDERS
    ]
    prompts = tokenizer.apply_chat_template(
        chats, tools=[TOOL], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.generate(**prompts, max_new_tokens=80, do_sample=False)
    answers = tokenizer.batch_decode(output[:, prompts["input_ids"].shape[1] :])
    return sum(json.dumps(value) in answer for order, answer in zip(ORDERS, answers, strict=True) for value in order)
