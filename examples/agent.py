"""An agent's loop: the model calls tools until it can answer.

python examples/agent.py "Is it warmer in Oslo or in Lima?"
"""

import sys
from typing import Literal

import constrained_gen as cg

MODEL = "ibm-granite/granite-4.0-350m"
TURNS = 5


def get_temperature(city: Literal["Oslo", "Lima", "Cairo"]) -> str:
    """Get the current temperature in a city.

    Args:
        city: The city's name.
    """
    return {"Oslo": "4 °C", "Lima": "22 °C", "Cairo": "31 °C"}[city]


def multiply(a: float, b: float) -> float:
    """Multiply two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


def answer(llm: cg.LLM, question: str) -> str:
    functions = {function.__name__: function for function in (get_temperature, multiply)}
    messages = [{"role": "user", "content": question}]
    for turn in range(TURNS):
        choice = "auto" if turn < TURNS - 1 else "none"  # the last turn must answer
        tools = cg.tool_call(functions.values(), llm.tokenizer, tool_choice=choice, parallel=True)
        result = llm.generate(messages, tools)
        if result.error:
            raise SystemExit(result.error)
        messages.append(result.message())
        if not result.calls:
            break
        for call in result.calls:
            value = functions[call.name](**call.arguments)
            print(f"{call.name}({call.json}) -> {value}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(value)})
    return result.text


if __name__ == "__main__":
    with cg.LLM(MODEL) as llm:
        print(answer(llm, " ".join(sys.argv[1:]) or "What is the temperature in Oslo and in Lima?"))
