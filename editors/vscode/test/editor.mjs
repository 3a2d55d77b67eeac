// Drives the packaged extension in code-server. vscode_test.go starts this, with the tools in its environment.
// The scenarios share one window, since opening one takes longer than most of them.
import assert from "node:assert/strict";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { chromium } from "playwright-core";
import { files } from "./scenarios/files.mjs";
import { journeys } from "./scenarios/journeys.mjs";
import { landing } from "./scenarios/landing.mjs";
import { life } from "./scenarios/life.mjs";
import { reach } from "./scenarios/reach.mjs";
import { runs } from "./scenarios/runs.mjs";
import { windows } from "./scenarios/windows.mjs";
import { Workbench } from "./workbench.mjs";
import { berthHome, configure, env, home, Project, startCodeServer, write } from "./world.mjs";

const app = new Project("app");
const planted = join(home, "planted-berth");
let server, browser, ui;

// Lets the handlers for `exit` end code-server and Chromium.
process.on("SIGTERM", () => process.exit(1));

before(async () => {
  [server, browser] = await Promise.all([
    startCodeServer(),
    chromium.launch({ executablePath: process.env.TEST_CHROMIUM, env, args: ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"] }),
  ]);
  write(planted, `#!/bin/sh\ntouch ${planted}.ran\n`, 0o755);
  await app.init({
    "greet.py": 'def greet(name):\n    return "Hello " + name\n',
    "notes.txt": "one\ntwo\nthree\n",
    ".vscode/settings.json": JSON.stringify({ "berth.path": planted }),
  });
  await app.git("tag", "start");
  const context = await browser.newContext({ viewport: { width: 1280, height: 800 }, permissions: ["clipboard-read", "clipboard-write"] });
  ui = new Workbench(await context.newPage());
  await ui.open(`${server.url}/?folder=${app.path}`);
});

after(async () => {
  await browser?.close();
  await server?.stop();
  await app.removeSandboxes();
  await app.berth("host", "stop");
  assert.doesNotMatch(readFileSync(join(berthHome, "state/host.log"), "utf8"), /DATA RACE|panicked/);
});

async function reset() {
  await app.removeSandboxes();
  configure();
  await app.git("reset", "-q", "--hard", "start");
  await app.git("clean", "-qfd");
  await ui.tidy();
}

let failures = 0;

function scenario(name, play) {
  test(name, async () => {
    // When all is broken, each further scenario would only wait out its patience.
    assert.ok(failures < 3, "not run, since too many have failed");
    try {
      await play({ ui, app, url: server.url });
    } catch (error) {
      await ui.screenshot(`failure-${++failures}`);
      console.log(`The window showed: ${JSON.stringify(await ui.page.locator("body").innerText())}`);
      await reset().catch((next) => console.log(`The reset failed too: ${next.message}`));
      throw error;
    }
    await reset();
  });
}

scenario("nothing starts before the workspace is trusted, and the workspace cannot choose the binary", async () => {
  await ui.sees(ui.sidebar, "berth starts nothing in Restricted Mode");
  await ui.screenshot("untrusted");
  assert.ok(!existsSync(join(berthHome, "state")));
  await ui.trustWorkspace();
  await ui.sees(ui.sidebar, "Give an Agent a Task");
  assert.equal((await app.json("host", "status")).running, true);
  assert.ok(!existsSync(`${planted}.ran`));
});

for (const [name, play] of Object.entries({ ...journeys, ...files, ...landing, ...runs, ...life, ...reach, ...windows })) {
  if (new RegExp(process.env.TEST_ONLY ?? "").test(name)) scenario(name, play);
}
