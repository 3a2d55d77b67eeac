import assert from "node:assert/strict";
import { created } from "./steps.mjs";

export const landing = {
  async "an alert shows its file and stands before a merge; one file or all are applied"({ ui, app }) {
    await created({ ui, app }, "risky");
    await app.inside("risky", "echo 'export RISK=1' >.envrc; echo four >>notes.txt; git mv greet.py hello.py");
    await ui.notice("risky changed .envrc", "Show File");
    await ui.editor("export RISK=1");
    await ui.sees(ui.status, "1 alert");
    await ui.row("Changes3 files +2 −0").waitFor();
    await ui.screenshot("alert");
    await ui.row("Merge into main").click();
    await ui.confirm(/may run these[^]*\.envrc/, "Cancel");

    await ui.rowAction(/^hello\.py/, "Apply This File");
    await ui.notice(/Applied .*hello\.py/);
    assert.deepEqual([app.read("greet.py"), app.read(".envrc"), app.read("notes.txt")], [undefined, undefined, "one\ntwo\nthree\n"]);
    assert.match(app.read("hello.py"), /def greet/);
    await ui.rowAction(/^Changes/, "Apply All");
    await ui.confirm(/may run these[^]*\.envrc/, "Apply Anyway");
    await ui.notice(/Applied .*notes\.txt/);
    assert.equal(app.read(".envrc"), "export RISK=1\n");
    assert.equal(await app.git("log", "-1", "--format=%s"), "Begin");
  },

  async "a merge stops at an alert that came while the user was asked"({ ui, app }) {
    await created({ ui, app }, "late");
    await app.inside("late", "echo four >>notes.txt; git commit -qam Four; echo >scratch.txt");
    await ui.row("Merge into main").click();
    await ui.sees(ui.dialog, "Merge late into main?");
    await app.inside("late", "echo >.envrc; git add .envrc; git commit -qm Late");
    await ui.confirm("Merge late into main?", "Merge");
    await ui.confirm(/not committed[^]*scratch\.txt/, "Merge Without Them");
    await ui.sees(ui.dialog, /may run without asking[^]*\.envrc/);
    assert.equal(app.read(".envrc"), undefined);
    await ui.confirm("may run without asking", "Merge Anyway");
    await ui.notice("Merged late into main");
    assert.deepEqual([app.read(".envrc"), app.read("scratch.txt")], ["\n", undefined]);
  },

  async "an overlap is compared, and its conflict goes to the sandbox to be solved"({ ui, app }) {
    await created({ ui, app }, "left");
    await created({ ui, app }, "right", "--checkout", "mountless", "--repo", app.path);
    await app.inside("left", "sed -i s/one/sinister/ notes.txt; git commit -qam Left");
    await app.inside("right", "cd app; sed -i s/one/dexter/ notes.txt; git commit -qam Right");
    await ui.notice("notes.txt has changed in left and in right", "Compare");
    await ui.editor("sinister");
    await ui.editor("dexter");
    await ui.row("notes.txtalso changed in left").waitFor();
    await ui.screenshot("overlap");

    await ui.command("berth: Fetch Branches");
    await ui.pick("Which sandbox", "right");
    await ui.notice("Fetched ");
    assert.equal(await app.git("log", "-1", "--format=%s", "berth-right/app/main"), "Right");

    await app.berth("merge", "left", "--rm");
    await ui.noRow(/^left/);
    await ui.row("notes.txtalso changed in your own tree").click();
    await ui.editors.locator(".tab.active", { hasText: "your own tree ↔ right" }).waitFor();
    await ui.editor("sinister");
    await ui.row("Merge into main").click();
    await ui.confirm("Merge right into main?", "Merge");
    await ui.notice("right conflicts with main", "Update Sandbox");
    await ui.notice("right now has conflicts", "Ask an Agent…");
    await ui.answer("Give an agent a task", "cd app; grep -q '<<<<<<<' notes.txt; echo both >notes.txt; git commit -qam Solve");
    await ui.pick("Which agent?", "sh");
    await ui.notice("sh in right has finished");
    await ui.row("Merge into main").click();
    await ui.confirm("Merge right into main?", "Squash");
    await ui.notice("Merged right into main");
    assert.equal(app.read("notes.txt"), "both\n");
    assert.equal(await app.git("rev-list", "--count", "HEAD"), "3");
  },
};
