"""Real clients, as a script that runs among their own packages: ``CLIENT URL MODEL [ARGUMENT...]``.

It prints its result as JSON. All tracing is off, so it talks to nothing but the server.
"""

import json
import os
import sys

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
os.environ |= {"OPENAI_API_KEY": "a", "HF_HUB_OFFLINE": "1"}
SYSTEM, QUESTION = "Use the tool. /no_think", "At what hour is high tide in Brest?"
asked = []


def high_tide(port: str) -> str:
    """Gives the hour of high tide in a port."""
    asked.append(port)
    return "High tide is at hour 17."


def tide_type():
    from pydantic import create_model

    return create_model("Tide", port=str, hour=int)


def langchain(url, name):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    tide, model = (
        tool(high_tide),
        ChatOpenAI(model=name, base_url=url, temperature=0, max_tokens=99),
    )
    model = model.bind_tools([tide], response_format=tide_type(), strict=True)
    chat = [("system", SYSTEM), ("user", QUESTION)]
    chat += [first := model.invoke(chat), *map(tide.invoke, first.tool_calls)]
    return asked, model.invoke(chat).additional_kwargs["parsed"].model_dump()


def openai_agents(url, name, api):
    import agents
    from openai import AsyncOpenAI

    agent = agents.Agent(
        "tides",
        instructions=SYSTEM,
        model=getattr(agents, f"OpenAI{api}Model")(name, AsyncOpenAI(base_url=url)),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=99),
        tools=[agents.function_tool(high_tide)],
        output_type=tide_type(),
    )
    return asked, agents.Runner.run_sync(agent, QUESTION, max_turns=2).final_output.model_dump()


def lm_eval(url, name, tokenizer, pairs):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    options = {"model": name, "tokenizer": tokenizer, "batch_size": 2}
    client = LocalCompletionsAPI(base_url=f"{url}/completions", **options)
    return client.loglikelihood(
        [Instance("loglikelihood", {}, (*e,), 0) for e in json.loads(pairs)]
    )


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
