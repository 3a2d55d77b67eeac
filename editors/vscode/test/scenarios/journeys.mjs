// From an empty view to merged work, with nothing but what the window offers.
import assert from "node:assert/strict";
import { gate, giveTask, release } from "./steps.mjs";

export const journeys = {
  async "a worktree: create, give a task, watch, review, merge, remove and undo"({ ui, app }) {
    await ui.screenshot("1-welcome");
    await ui.sidebar.getByRole("button", { name: "Create a Sandbox", exact: true }).click();
    await ui.sees(ui.picker, /Worktree[^]*You merge when ready[^]*Clone[^]*Mountless[^]*Shared[^]*least isolated/);
    await ui.screenshot("2-checkout");
    await ui.pick("where should its code live?", "Worktree");
    await ui.pick("what should isolate it?", "native");
    await ui.answer("its name", "fix");
    await ui.row("fixrunning · berth/fix").waitFor();
    await ui.sees(ui.status, "berth: 1 running");
    await ui.row("No changes yet").waitFor();
    await ui.screenshot("3-created");

    await giveTask(ui, `echo thinking$((6*7)); sed -i s/Hello/Howdy/ greet.py; ${gate}; printf 'a\\nb\\n' >new.txt; git add -A; git commit -qm Howdy`);
    await ui.output("thinking42");
    await ui.row("sh is working").waitFor();
    await ui.sees(ui.status, "1 agent at work");
    await ui.row("greet.py+1 −1").click();
    await ui.editor("Hello");
    await ui.editor("Howdy");
    await ui.screenshot("4-working");
    await release(app, "fix");
    await ui.row("new.txt+2 −0").waitFor();

    await ui.notice("sh in fix has finished, with 1 commit", "Review");
    await ui.sees(ui.editors.locator(".multiDiffEditor"), /greet\.py[^]*Howdy/);
    await ui.sees(ui.editors.locator(".multiDiffEditor"), "new.txt");
    await ui.row("Changes2 files +3 −1 · 1 commit").waitFor();
    await ui.screenshot("5-review");
    await ui.row("Merge into main").click();
    await ui.confirm(/Merge fix into main\?[^]*2 files changed/, "Merge");
    await ui.notice("Merged fix into main", "Remove Sandbox");
    assert.match(app.read("greet.py"), /Howdy/);
    assert.equal(await app.git("log", "-1", "--format=%s"), "Howdy");

    await ui.notice("Removed fix");
    assert.deepEqual(await app.states(), {});
    assert.equal(await ui.editors.locator(".tab", { hasText: /Changes in fix|greet/ }).count(), 0);
    await ui.noRow(/^fix/);
    await ui.notice("Removed fix", "Undo");
    await ui.row(/^fix(running|stopped)/).waitFor();
    assert.equal(await app.inside("fix", "cat new.txt"), "a\nb");
  },

  async "a mountless sandbox: give a task, watch, review, commit and merge, remove"({ ui, app }) {
    await ui.sidebar.getByRole("button", { name: "Give an Agent a Task", exact: true }).click();
    await ui.answer("Give an agent a task", `echo four >>notes.txt; ${gate}; echo five >>notes.txt; rm greet.py`);
    await ui.pick("Which agent?", "sh");
    await ui.pick("where should its code live?", "Mountless");
    await ui.pick("what should it start with?", "A copy of this project");
    await ui.pick("what should isolate it?", "native");
    await ui.answer("its name");

    await ui.row("notes.txt+1 −0 · app").click();
    await ui.editor("four");
    assert.equal((await app.json("inspect", "task-1")).checkout, "mountless");
    await release(app, "task-1");
    await ui.editor("five");
    await ui.notice("sh in task-1 has finished", "Review");
    await ui.sees(ui.editors.locator(".multiDiffEditor"), /def greet/);
    await ui.sees(ui.editors.locator(".multiDiffEditor"), /five/);
    await ui.screenshot("6-mountless");

    await ui.row("Merge into main").click();
    await ui.confirm("Merge task-1 into main?", "Merge");
    await ui.confirm(/not committed[^]*app\/notes\.txt/, "Commit and Merge");
    await ui.answer("Commit and merge", "Count to five");
    await ui.notice("Merged task-1 into main");
    assert.equal(app.read("notes.txt"), "one\ntwo\nthree\nfour\nfive\n");
    assert.equal(app.read("greet.py"), undefined);
    assert.equal(await app.git("log", "-1", "--format=%s"), "Count to five");
    await ui.rowAction(/^task-1/, "Remove", () => ui.row(/^task-1/).isHidden());
    await ui.notice("Removed task-1");
    assert.deepEqual(await app.states(), {});
  },
};
