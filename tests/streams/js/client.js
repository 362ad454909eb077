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

  async wait() {
    say(await client.runs.wait(thread, ...JSON.parse(argument)));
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

  // It sends parameters that the Python client leaves out, and the server refuses unknown ones.
  async tour() {
    const { assistants, crons, runs, store, threads } = client;
    const one = { input: { n: 1 } };
    const { assistant_id: assistant } = await assistants.create({ graphId: "nested" });
    await assistants.update(assistant, { name: "renamed" });
    await assistants.setLatest(assistant, 1);
    for (const read of ["get", "getGraph", "getSchemas", "getSubgraphs", "getVersions"]) {
      await assistants[read](assistant);
    }

    const { run_id: run } = await runs.create(thread, assistant, one);
    say(await runs.join(thread, run));
    const { checkpoint } = await threads.getState(thread);
    const shown = { lastEventId: "-1", checkpointId: checkpoint.checkpoint_id };
    for await (const part of runs.joinStream(thread, run, shown)) if (part.event === "end") say("end");
    say(await runs.wait(thread, assistant, one));
    await runs.cancel(thread, run);
    await runs.cancelMany({ threadId: thread, runIds: [run] });
    await runs.get(thread, run);
    await runs.list(thread);
    await threads.getState(thread, checkpoint);
    await threads.updateState(thread, { values: { n: 5 } });
    await threads.getHistory(thread);
    say((await threads.get(thread)).values);

    await threads.update(thread, { metadata: { toured: true } });
    const { thread_id: copy } = await threads.copy(thread);
    await threads.delete(copy);
    await threads.create();
    await runs.delete(thread, run);
    await runs.wait(null, assistant, one);
    await runs.createBatch([{ assistantId: assistant, ...one }]);

    const yearly = { schedule: "0 0 1 1 *", ...one };
    const { cron_id: cron } = await crons.create(assistant, yearly);
    await crons.createForThread(thread, assistant, yearly);
    await crons.update(cron, { enabled: false });
    await crons.delete(cron);

    await store.putItem(["a"], "key", { n: 1 });
    say((await store.getItem(["a"], "key")).value);
    await store.searchItems(["a"]);
    await store.listNamespaces();
    await store.deleteItem(["a"], "key");

    for (const kind of [assistants, crons, threads]) {
      await kind.search();
      await kind.count();
    }
    await assistants.delete(assistant);
  },
};

await scenarios[scenario]();
// A thread's stream never ends by itself.
process.stdout.write("", () => process.exit(0));
