// A support desk on OpenAI's SDK for Node.
import { readFileSync } from "node:fs";
import OpenAI from "openai";

const orders = JSON.parse(readFileSync(new URL("orders.json", import.meta.url)));
const client = new OpenAI();
const model = "gpt-4.1-mini";

const tools = [
  {
    type: "function",
    function: {
      name: "get_order",
      description: "Look up an order by its number.",
      parameters: { type: "object", properties: { order_id: { type: "string" } }, required: ["order_id"] },
    },
  },
];

async function triage(ticket) {
  const response = await client.responses.create({
    model,
    instructions: "You sort support tickets. Answer with one word: damaged, late or unwanted.",
    input: ticket,
  });
  return response.output_text;
}

async function decide(ticket, topic) {
  const instructions = `You decide what a shop offers its customers.
The problem in this ticket is: ${topic}.
Look up the order first. Answer with one of: replacement, refund, store credit.`;
  const messages = [
    { role: "developer", content: instructions },
    { role: "user", content: ticket },
  ];
  while (true) {
    const completion = await client.chat.completions.create({ model, messages, tools });
    const { message } = completion.choices[0];
    if (!message.tool_calls?.length) return message.content;
    messages.push(message);
    for (const call of message.tool_calls) {
      const { order_id } = JSON.parse(call.function.arguments);
      messages.push({ role: "tool", tool_call_id: call.id, content: JSON.stringify(orders[order_id]) });
    }
  }
}

const ticket = process.argv[2];
const decision = await decide(ticket, await triage(ticket));
const stream = await client.chat.completions.create({
  model,
  messages: [
    { role: "system", content: "You write to the customer. State the decision in one sentence." },
    { role: "user", content: `Decision: ${decision}` },
  ],
  stream: true,
});
for await (const chunk of stream) {
  process.stdout.write(chunk.choices[0]?.delta?.content ?? "");
}
process.stdout.write("\n");
