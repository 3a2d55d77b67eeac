import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join, relative } from "node:path";
import { test } from "node:test";
import { BinaryMissing, findBinary } from "../src/binary.ts";
import { inert, printable, renderEvent, visible } from "../src/text.ts";

const read = (name) => readFileSync(new URL(`../${name}`, import.meta.url), "utf8");

test("inert text has no link, icon or second line, and reads as it did", () => {
  const text = "[a](command:x) [b]](https://example.com) $(bug) $$((zap))";
  assert.doesNotMatch(inert(text), /[\]$]\(/);
  assert.equal(inert(text).replaceAll("\u200b", ""), text);
  assert.equal(inert("one\ntwo\u202etxt.sh\x1b[2J"), "one two\\u202etxt.sh\\u001b[2J");
  assert.equal(inert("x".repeat(50), 3), "xxx…");
});

test("output loses its escapes, while what is to be trusted loses nothing", () => {
  assert.equal(printable("\x1b[31mred\x1b[m \x1b]8;;command:x\x07link\x1b]8;;\x1b\\\r\n\tnext\x07"), "red link\n\tnext\\u0007");
  assert.equal(visible("true \x1b]; hidden\x07\rfalse"), "true \\u001b]; hidden\\u0007\\u000dfalse");
});

test("every type of event that the protocol has is shown, or is left out on purpose", () => {
  const usage = { inputTokens: 1, outputTokens: 2 };
  const result = { status: "failed", startedAt: "2026-01-01T00:00:00Z", endedAt: "2026-01-01T00:00:03Z", commits: [], usage, error: "refused" };
  const cases = {
    iteration: [{ iteration: 2 }, "\n== iteration 2"],
    text: [{ text: "one\ntwo" }, "one\ntwo"],
    toolCall: [{ tool: "Bash", text: `ls\n${"x".repeat(300)}` }, `> Bash ls ${"x".repeat(197)}…`],
    prompt: [{ text: "fix\nit" }, "prompt: fix it"],
    toolResult: [{ text: "no such\nfile", failed: true, exitCode: 2 }, "< failed with 2: no such file"],
    checking: [{ text: "make\nmake test" }, "checking: make; make test"],
    check: [{ check: { command: "make", exitCode: 2, output: "one\ntwo\n" } }, "check failed with 2: make\none\ntwo"],
    usage: [{ usage }, undefined],
    retry: [{ text: "rate limited" }, "berth: rate limited"],
    error: [{ text: "refused" }, undefined],
    log: [{ text: "on stderr" }, "on stderr"],
    notice: [{ text: "from berth" }, "berth: from berth"],
    finished: [{ result }, "\n== failed after 3 s, 0 commits, 1 tokens in, 2 out\nrefused"],
  };
  const types = JSON.parse(read("../../docs/protocol.schema.json")).$defs.RunEvent.properties.type.enum;
  assert.deepEqual(Object.keys(cases).sort(), types.sort());
  for (const [type, [members, shown]] of Object.entries(cases)) assert.equal(renderEvent({ type, ...members }), shown, type);
});

test("the binary is the setting's, else the bundled one, else one on the PATH that the workspace does not hold", () => {
  const home = mkdtempSync(join(homedir(), "binary"));
  const program = (name) => {
    mkdirSync(dirname(join(home, name)), { recursive: true });
    writeFileSync(join(home, name), "", { mode: 0o755 });
    return join(home, name);
  };
  const [own, bundled, installed, planted] = ["own/berth", "extension/berth", "bin/berth", "project/bin/berth"].map(program);
  symlinkSync(dirname(planted), join(home, "link"));
  const unsafe = [relative(".", dirname(own)), dirname(planted), join(home, "link")];
  const places = { setting: "~/own/berth", bundled, searchPath: [...unsafe, dirname(installed)].join(":"), home, workspace: [join(home, "project")] };

  assert.equal(findBinary(places), own);
  assert.equal(findBinary({ ...places, setting: "" }), bundled);
  assert.equal(findBinary({ ...places, setting: "", bundled: home }), installed);
  assert.throws(() => findBinary({ ...places, setting: "", bundled: home, searchPath: unsafe.join(":") }), BinaryMissing);
  for (const setting of [relative(".", own), join(home, "none")]) assert.throws(() => findBinary({ ...places, setting }), /berth\.path/);
});

test("every command that the manifest names is registered", () => {
  const source = readdirSync(new URL("../src/commands", import.meta.url)).map((name) => read(`src/commands/${name}`)).join("");
  const registered = Array.from(source.matchAll(/ctx\.command\("(\w+)"/g), ([, name]) => name);
  const named = Array.from(read("package.json").matchAll(/command(?:": "|:)berth\.(\w+)/g), ([, name]) => name);
  assert.ok(named.length > 0);
  assert.deepEqual(named.filter((name) => !registered.includes(name)), []);
});

test("the lock file names no registry", () => {
  assert.doesNotMatch(read("package-lock.json"), /"resolved"/);
});
