"""The real models, prompts and kinds of sampling with which every engine is held to stock's seeded tokens."""

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"]
PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Erkläre, wie eine Wärmepumpe funktioniert.",
    "A train covers 180 km in 2.5 hours. What is its speed? Show your steps.",
    "Write a short story about a lighthouse keeper.",
    "Расскажи, чем знаменито озеро Байкал.",
    "Draft a polite reply to a customer whose parcel is late.",
    "¿Cómo se prepara una tortilla de patatas?",
)
SAMPLED = {
    "no cut-off": {"temperature": 1.0},
    "top_p": {"temperature": 1.0, "top_p": 0.95},
    "min_p": {"temperature": 1.0, "min_p": 0.05},
    "Qwen's defaults": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    "Gemma's defaults": {"temperature": 1.0, "top_k": 64, "top_p": 0.95},
}


def chats(count):
    return [[{"role": "user", "content": prompt}] for prompt in PROMPTS[:count]]
