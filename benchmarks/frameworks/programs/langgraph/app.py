"""A support desk as a LangGraph graph."""

import json
import sys
from pathlib import Path

from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

ORDERS = json.loads(Path(__file__).with_name("orders.json").read_text())
llm = ChatOpenAI(model="gpt-4.1-mini", temperature=0)


class State(MessagesState):
    topic: str
    reply: str


@tool
def get_order(order_id: str) -> dict:
    """Look up an order by its number."""
    return ORDERS[order_id]


decide_prompt = ChatPromptTemplate.from_messages(
    [
        (
            "system",
            "You decide what a shop offers its customers. The problem in this ticket is: {topic}. "
            "Look up the order first. Answer with one of: replacement, refund, store credit.",
        ),
        MessagesPlaceholder("messages"),
    ]
)
reply_prompt = ChatPromptTemplate.from_messages(
    [("system", "You write to the customer. State the decision in one sentence."), ("human", "Decision: {decision}")]
)


def triage(state: State):
    system = SystemMessage("You sort support tickets. Answer with one word: damaged, late or unwanted.")
    return {"topic": llm.invoke([system, *state["messages"]]).text}


def decide(state: State):
    return {"messages": [(decide_prompt | llm.bind_tools([get_order])).invoke(state)]}


def reply(state: State):
    chain = reply_prompt | llm | StrOutputParser()
    return {"reply": chain.invoke({"decision": state["messages"][-1].text})}


builder = StateGraph(State)
builder.add_node(triage)
builder.add_node(decide)
builder.add_node("tools", ToolNode([get_order]))
builder.add_node(reply)
builder.add_edge(START, "triage")
builder.add_edge("triage", "decide")
builder.add_conditional_edges("decide", tools_condition, {"tools": "tools", END: "reply"})
builder.add_edge("tools", "decide")
builder.add_edge("reply", END)
graph = builder.compile()


def answer(ticket: str) -> str:
    return graph.invoke({"messages": [HumanMessage(ticket)]})["reply"]


if __name__ == "__main__":
    print(answer(sys.argv[1]))
