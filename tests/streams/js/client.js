// Uses the JavaScript SDK as an application would. Prints what it hears, one JSON value a line.
import { Client } from "@langchain/langgraph-sdk";

const [scenario, thread, argument] = process.argv.slice(2);
const client = new Client({ apiUrl: process.env.API_URL, apiKey: process.env.API_KEY });
const say = (value) => console.log(JSON.stringify(value));

async function hear(stream) {
  const parts = [];
  for await (const part of stream) {
    say(part);
    parts.push(part);
  }
  return parts;
}

const scenarios = {
  async stream() {
    await hear(client.runs.stream(thread, ...JSON.parse(argument)));
  },

  async answer() {
    const watching = client.threads.joinStream(thread, { streamMode: "lifecycle", lastEventId: "-" });
    const asked = await hear(client.runs.stream(thread, "asker", { input: { n: 1 } }));
    const [question] = asked.at(-2).data.__interrupt__;
    await hear(client.runs.stream(thread, "asker", { command: { resume: { [question.id]: 5 } } }));
    for await (const part of watching) {
      if (part.event === "interrupts") return say(part);
    }
  },

  async rejoin() {
    const whole = [];
    const options = { input: { n: 1 }, streamResumable: true };
    for await (const part of client.runs.stream(thread, "doubler", options)) whole.push(part);
    await hear(client.runs.joinStream(thread, whole[0].data.run_id, { lastEventId: whole[1].id }));
  },
};

await scenarios[scenario]();
// A thread's stream never ends by itself.
process.stdout.write("", () => process.exit(0));
