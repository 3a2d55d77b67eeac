import assert from "node:assert/strict";
import { eventually } from "../world.mjs";
import { created } from "./steps.mjs";

export const files = {
  async "a file follows the sandbox, saves, and never overwrites an edit unasked"({ ui, app }) {
    await created({ ui, app }, "box", "--checkout", "clone");
    const firstLine = () => app.inside("box", "head -1 notes.txt");
    const saved = () => ui.editors.locator(".tab.dirty").first().waitFor({ state: "detached" });
    await ui.openFile("notes.txt");
    await ui.editor("three");
    await app.inside("box", "echo live >>notes.txt; echo >fresh.txt");
    await ui.editor("live");
    await eventually("the new file is in the changes and in the files", async () => (await ui.rows("fresh.txt").count()) === 2);

    await ui.typeInEditor("1");
    await ui.page.keyboard.press("Control+s");
    await saved();
    assert.equal(await firstLine(), "1one");

    // The size stays, which the editor's own check takes for no change.
    await ui.typeInEditor("2");
    await app.inside("box", "sed -i s/one/ONE/ notes.txt");
    await ui.page.keyboard.press("Control+s");
    await ui.confirm("notes.txt has changed in box", "Compare");
    await ui.editor("1ONE");
    await ui.notice("Your edits are still in the editor");
    assert.equal(await firstLine(), "1ONE");
    await ui.notice("Your edits are still in the editor", "Retry");
    await ui.confirm("notes.txt has changed in box", "Overwrite");
    await eventually("it is overwritten", async () => (await firstLine()) === "21one");
    await saved();

    await ui.editors.locator(".tab", { hasText: /^notes\.txt/ }).click();
    await ui.rowAction(/^box/, "Stop", () => ui.row("boxstopped").isVisible());
    await ui.typeInEditor("3");
    await ui.page.keyboard.press("Control+s");
    await ui.row("boxrunning").waitFor();
    await saved();
    assert.equal(await firstLine(), "321one");
    // Its watcher has started again.
    await app.inside("box", "echo again >>notes.txt");
    await ui.editor("again");
  },
};
