// Prints the schemas that Node's libraries make, each with a value.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { InMemoryTransport } from "@modelcontextprotocol/sdk/inMemory.js";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { z } from "zod";
import { zodToJsonSchema } from "zod-to-json-schema";
import { z as z3 } from "zod/v3";

const shape = {
  count: z.int(),
  email: z.email(),
  id: z.uuid().optional(),
  site: z.url().optional(),
  at: z.iso.datetime().optional(),
  clock: z.iso.time().optional(),
  wait: z.iso.duration().optional(),
  branch: z.string().startsWith("feat/").min(6).optional(),
  env: z.record(z.string(), z.string()).optional(),
  pair: z.tuple([z.string(), z.number().positive()]).optional(),
  step: z.discriminatedUnion("do", [
    z.object({ do: z.literal("wait"), seconds: z.number().nullable() }),
    z.object({ do: z.literal("stop") }),
  ]),
};
const value = {
  count: -5,
  email: "a@example.com",
  id: "123e4567-e89b-12d3-a456-426614174000",
  site: "https://example.com/a",
  at: "2024-02-29T10:00:00Z",
  clock: "09:30",
  wait: "PT5M",
  branch: "feat/é",
  env: { HOME: "/root" },
  pair: ["a", 0.5],
  step: { seconds: null, do: "wait" },
};
z.object(shape).parse(value);

const older = z3.object({
  count: z3.number().int(),
  names: z3.array(z3.string().optional()),
  env: z3.record(z3.string().min(1), z3.boolean()),
  email: z3.string().email().nullish(),
});
const olderValue = { count: 1, names: ["a"], env: { CI: true }, email: "a@example.com" };
older.parse(olderValue);

const server = new McpServer({ name: "test", version: "1" });
server.registerTool("f", { inputSchema: shape }, () => ({ content: [] }));
const client = new Client({ name: "test", version: "1" });
const [near, far] = InMemoryTransport.createLinkedPair();
await Promise.all([server.connect(far), client.connect(near)]);
const { tools } = await client.listTools();

console.log(
  JSON.stringify({
    zod: [z.toJSONSchema(z.object(shape)), value],
    "zod 3": [zodToJsonSchema(older), olderValue],
    "MCP for Node": [tools[0].inputSchema, value],
  }),
);
