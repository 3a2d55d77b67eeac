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

    await ui.rowAction(/^hello\.py/, "Apply This File", () => app.read("hello.py"));
    await ui.notice(/Applied .*hello\.py/);
    assert.deepEqual([app.read("greet.py"), app.read(".envrc"), app.read("notes.txt")], [undefined, undefined, "one\ntwo\nthree\n"]);
    assert.match(app.read("hello.py"), /def greet/);
    await ui.rowAction(/^Changes/, "Apply All", () => ui.dialog.isVisible());
    await ui.confirm(/may run these[^]*\.envrc/, "Apply Anyway");
    await ui.notice(/Applied .*notes\.txt/);
    assert.equal(app.read(".envrc"), "export RISK=1\n");
    assert.equal(await app.git("log", "-1", "--format=%s"), "Begin");
  },

  async "a merge or an apply stops at work that came while the user was asked"({ ui, app }) {
    await created({ ui, app }, "late");
    await app.inside("late", "echo four >>notes.txt; git commit -qam Four; echo >scratch.txt");
    await ui.row("Merge into main").click();
    await ui.sees(ui.dialog, "Merge late into main?");
    await app.inside("late", "echo five >>notes.txt; git commit -qam Late");
    await ui.confirm("Merge late into main?", "Merge");
    assert.doesNotMatch(await ui.notice("the work of late has changed", "Show the changes"), /berth status/);
    await ui.sees(ui.editors.locator(".multiDiffEditor"), "five");

    await app.inside("late", "echo >.envrc; git add .envrc; git commit -qm Risk");
    await ui.rowAction(/^Changes/, "Apply All", () => ui.dialog.isVisible());
    await ui.sees(ui.dialog, /may run these[^]*\.envrc/);
    await app.inside("late", "echo unseen >.envrc; git commit -qam Unseen");
    await ui.confirm("may run these", "Apply Anyway");
    await ui.notice("the work of late has changed");
    assert.deepEqual([await app.git("log", "-1", "--format=%s"), await app.git("status", "--short")], ["Begin", ""]);

    await ui.row("Merge into main").click();
    await ui.confirm(/may run these[^]*\.envrc/, "Merge Anyway");
    await ui.confirm(/not committed[^]*scratch\.txt/, "Merge Without Them");
    await ui.notice("Merged late into main");
    assert.deepEqual([app.read(".envrc"), app.read("scratch.txt")], ["unseen\n", undefined]);
  },

  async "a merge asks about a risk that the listing did not have"({ ui, app }) {
    app.write(".gitattributes", "*.dat filter=tidy\n");
    await app.commit("Filter");
    await created({ ui, app }, "raw", "--checkout", "clone");
    await app.inside("raw", "echo raw >a.dat; git add a.dat; git commit -qm Raw");
    await ui.row("Merge into main").click();
    await ui.sees(ui.dialog, /Merge raw into main/);
    await app.git("config", "filter.tidy.clean", "cat");
    await ui.confirm("Merge raw into main?", "Merge");
    await ui.sees(ui.dialog, /look at first[^]*a\.dat \(your git would have run a filter/);
    assert.equal(app.read("a.dat"), undefined);
    await ui.confirm("look at first", "Merge Anyway");
    await ui.notice("Merged raw into main");
    assert.equal(app.read("a.dat"), "raw\n");
    await app.git("config", "--remove-section", "filter.tidy");
  },

  async "an unfinished update is shown, aborted and finished; markers are discarded"({ ui, app }) {
    await created({ ui, app }, "stuck");
    await app.inside("stuck", "sed -i s/one/theirs/ notes.txt; git commit -qam Theirs");
    app.write("notes.txt", "ours\ntwo\nthree\n");
    await app.commit("Ours");
    await app.inside("stuck", "truncate -s 100M large.bin");
    await ui.row("large.binnot counted").waitFor();
    await ui.row(/^notes\.txt.*conflicts/).waitFor();
    await app.inside("stuck", "rm large.bin");
    const update = async () => {
      await ui.row("Merge into main").click();
      await ui.notice("stuck conflicts with main", "Update the sandbox");
      await ui.row("Unfinished merge1 file to solve").waitFor();
    };
    await update();
    await ui.row("notes.txtconflict to solve").click();
    await ui.editor("<<<<<<<");
    await ui.row("Merge into main").click();
    await ui.withNotice("in the middle of git merge", async (notice) => {
      assert.deepEqual(await notice.locator(".monaco-button").allInnerTexts(), ["Show Details", "Abort the merge"]);
    });
    assert.doesNotMatch(await ui.notice("in the middle of git merge", "Abort the merge"), /--abort/);
    await ui.confirm("throws away the edits", "Abort the merge");
    await ui.notice("Aborted the merge in stuck");
    await ui.noRow("Unfinished merge");

    await update();
    await app.inside("stuck", "echo both >notes.txt");
    await ui.row("Unfinished mergeclick to finish it").click();
    await ui.notice("stuck is up to date with main");

    await app.inside("stuck", "printf '<<<<<<< a\\nx\\n=======\\ny\\n>>>>>>> b\\n' >>greet.py");
    await ui.row("Merge into main").click();
    await ui.notice("markers of a conflict", "Discard these files");
    await ui.confirm("throws away the sandbox's work on greet.py", "Discard these files");
    await ui.notice("Done in stuck");
    assert.equal(await app.inside("stuck", "git status --short; cat notes.txt"), "both");
  },

  async "a merge into another branch shows what it does to that one"({ ui, app }) {
    await app.git("checkout", "-qb", "gone");
    await created({ ui, app }, "stray");
    await app.inside("stray", "echo four >>notes.txt; git commit -qam Four");
    await app.git("checkout", "-q", "main");
    await app.git("branch", "-D", "gone");
    app.write("notes.txt", "zero\none\ntwo\nthree\n");
    await app.commit("Zero");
    await ui.row("Merge into gone").click();
    await ui.notice("the host has no branch", "Merge into main");
    await ui.confirm(/Merge stray into main\?[^]*1 file changed/, "Merge");
    await ui.notice("Merged stray into main");
    assert.equal(app.read("notes.txt"), "zero\none\ntwo\nthree\nfour\n");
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
    await ui.notice("right conflicts with main", "Update the sandbox");
    await ui.notice("right now has conflicts", "Ask an Agent…");
    await ui.answer("Give an agent a task", "grep -q '<<<<<<<' notes.txt; echo both >notes.txt; git commit -qam Solve");
    await ui.pick("Which agent?", "sh");
    await ui.notice("sh in right has finished");
    await ui.row("Merge into main").click();
    await ui.confirm("Merge right into main?", "Squash");
    await ui.notice("Merged right into main");
    assert.equal(app.read("notes.txt"), "both\n");
    assert.equal(await app.git("rev-list", "--count", "HEAD"), "3");
  },
};
