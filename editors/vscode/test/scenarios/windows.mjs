// What happens around the extension: reloads, a host that dies, settings and folders.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { eventually, extensions, home, Project, setMachineSettings, write } from "../world.mjs";
import { created, gate, giveTask, release } from "./steps.mjs";

/** Only declares what Remote - SSH declares, which cannot be had here. */
function installStandInForRemoteSsh() {
  const folder = "berth.ssh-stand-in-1.0.0";
  const manifest = { name: "ssh-stand-in", publisher: "berth", version: "1.0.0", engines: { vscode: "^1.90.0" }, main: "main.js", extensionKind: ["workspace"] };
  write(join(extensions, folder, "package.json"), JSON.stringify({ ...manifest, activationEvents: ["onResolveRemoteAuthority:ssh-remote"] }));
  write(join(extensions, folder, "main.js"), "");
  const index = join(extensions, "extensions.json");
  const entry = { identifier: { id: "berth.ssh-stand-in" }, version: "1.0.0", location: { scheme: "file", path: join(extensions, folder) }, relativeLocation: folder };
  write(index, JSON.stringify([...JSON.parse(readFileSync(index, "utf8")), entry]));
}

export const windows = {
  async "a reload picks a run up and starts no stopped sandbox; a killed host comes back"({ ui, app }) {
    await created({ ui, app }, "long");
    await giveTask(ui, `echo before$((1+1)); ${gate}; echo after$((2+2))`);
    await ui.output("before2");
    await created({ ui, app }, "idle", "--checkout", "clone");
    await app.inside("idle", "echo waiting >left-open.txt");
    await ui.row("left-open.txt").click();
    await ui.editor("waiting");
    await app.berth("stop", "idle");

    await Promise.all([ui.page.waitForEvent("load"), ui.command("Developer: Reload Window")]);
    await ui.showView();
    await ui.openOutput("sh is working", "before2");
    await release(app, "long");
    await ui.output(/before2[^]*after4/);
    await ui.notice("sh in long has finished");
    await ui.screenshot("reloaded");
    assert.deepEqual(await app.states(), { long: "running", idle: "stopped" });

    await giveTask(ui, `echo once$((3+3)); ${gate}; echo then$((4+4))`);
    await ui.output("once6");
    const { pid } = await app.json("host", "status");
    process.kill(pid, "SIGKILL");
    await release(app, "long");
    await ui.notice("sh in long has finished");
    assert.equal((await ui.output(/then8[^]*== succeeded/)).match(/once6/g).length, 1);
    assert.notEqual((await app.json("host", "status")).pid, pid);
    await app.inside("long", "echo >revived.txt");
    await ui.row("revived.txt").waitFor();
    assert.deepEqual(await app.states(), { long: "running", idle: "stopped" });
    await ui.notice("idle is stopped, so its files cannot be shown", "Start");
    await ui.editor("waiting");
  },

  async "the setting names the binary, and one that is missing or fails says so"({ ui }) {
    setMachineSettings({ "berth.path": join(home, "nowhere") });
    await ui.sees(ui.sidebar, "The berth program was not found");
    await ui.screenshot("missing");
    const own = join(home, "own-berth");
    write(own, `#!/bin/sh\n[ -e ${own}.mended ] && exec ${process.env.TEST_BERTH} "$@"\necho out of order >&2; exit 1\n`, 0o755);
    setMachineSettings({ "berth.path": own });
    await ui.row(/Reconnecting to berth.*out of order/).waitFor();
    await ui.sees(ui.status, "berth: reconnecting");
    write(`${own}.mended`, "");
    await ui.sees(ui.sidebar, "Give an Agent a Task");
    await ui.command("berth: Check Setup");
    await ui.editor(/ok +git/);
  },

  async "each folder has its own sandboxes, and one opens as a remote"({ ui, app, url }) {
    const lib = await new Project("lib").init({ "lib.txt": "lib\n", "docs/index.md": "docs\n" });
    const workspace = join(home, "both.code-workspace");
    write(workspace, JSON.stringify({ folders: [{ path: "app" }, { path: "lib" }, { path: "lib/docs" }] }));
    installStandInForRemoteSsh();
    await app.berth("create", "same");
    await ui.openWorkspace(`${url}/?workspace=${workspace}`, "app");
    await ui.trustWorkspace();
    // The rows move down until the first folder's sandbox has all of its own.
    await ui.sees(ui.sidebar, /No changes yet[^]*Give an agent a task[^]*Create a sandbox/);
    await ui.row("Create a sandbox").click();
    await ui.pick("where should its code live?", "Shared");
    await ui.pick("what should isolate it?", "native");
    await ui.answer("its name", "same");
    await eventually("both are shown", async () => (await ui.rows(/^samerunning/).count()) === 2);
    await lib.inside("same", "echo more >>lib.txt");
    await ui.sees(ui.sidebar, /app\s+same[^]*No changes yet[^]*lib\s+same[^]*lib\.txt/);
    assert.equal(await ui.rows(/^(docs|Merge)/).count(), 0);
    await ui.screenshot("folders");

    await ui.command("Workspaces: Remove Folder from Workspace...");
    await ui.picker.locator(".monaco-list-row .label-name").getByText("lib", { exact: true }).click();
    await ui.sees(ui.sidebar, /app\s+same[^]*docs\s+same[^]*lib\.txt/);

    await ui.command("berth: Open as Remote…");
    await ui.pick("Which sandbox", "same");
    // code-server leaves the host out of a new window's address, so that is read in the log, and the window is not loaded.
    let address;
    await ui.page.context().route(/\?folder=/, (route) => {
      address = new URL(route.request().url()).searchParams.get("folder");
      return route.abort();
    });
    await ui.confirm(/trusts the remote side[^]*Include line/, "Open");
    assert.equal(await eventually("a window opens", () => address), await app.berth("path", "same"));
    assert.match(readFileSync(join(home, ".ssh/config"), "utf8"), /^Include /m);
    await (await eventually("its tab is there", () => ui.page.context().pages()[1])).close();
    await ui.command("berth: Show Log");
    // The panel wraps long lines wherever it likes.
    await eventually("the log has the address", async () => (await ui.output("opening")).replace(/\s/g, "").includes("vscode-remote://ssh-remote+same.app.berth/"));
  },
};
