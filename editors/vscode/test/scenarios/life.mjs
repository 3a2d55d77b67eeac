import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { configure, eventually } from "../world.mjs";
import { created } from "./steps.mjs";

async function create(ui, name) {
  await ui.command("berth: Create a Sandbox…");
  await ui.pick("where should its code live?", "Worktree");
  await ui.pick("what should isolate it?", "native");
  await ui.answer("its name", name);
}

export const life = {
  async "a config that needs trust is shown, declined, then granted"({ ui, app }) {
    app.write(".berth/config.toml", 'env = ["SHELL"]\n');
    await create(ui, "asks");
    await ui.confirm(/Trust the berth config of app\?[^]*env = .*SHELL/, "Cancel");
    assert.deepEqual(await app.states(), {});
    await create(ui, "asks");
    await ui.confirm("Trust the berth config of app?", "Trust");
    await ui.sees(ui.sidebar, /asksrunning.*\s+No changes yet/);
    await ui.noRow("needs your trust");

    app.write(".berth/ready.sh", `${"# padding\n".repeat(12)}echo the last line\n`);
    app.write(".berth/config.toml", '[hooks]\nhost_ready = ["sh .berth/ready.sh"]\n');
    await ui.row("needs your trust").click();
    await ui.editor("# padding");
    await ui.screenshot("trust-long");
    await ui.pick("Trust the berth config of app?", "Trust");
    await ui.noRow("needs your trust");
    assert.equal((await app.json("trust")).trusted, true);
  },

  async "a create shows its progress and is cancelled; one that fails shows why"({ ui, app }) {
    configure(`setup = ["echo installing$((2+3)); sleep 600"]`);
    await create(ui, "slow");
    await ui.notice(/Creating slow.*installing5/, "Cancel");
    await eventually("the create is undone", async () => !(await app.states()).slow);

    configure(`setup = ["echo first$((1+1)); echo last$((2+2)); exit 3"]`);
    await create(ui, "bad");
    await ui.notice(/— last4/, "Show Details");
    await ui.editor(/first2[^]*last4/);
  },

  async "drift and a broken sandbox are answered by recreate, and a removed one is restored"({ ui, app }) {
    await created({ ui, app }, "old");
    app.write(".berth/config.toml", 'env = ["WORD=new"]\n');
    await ui.row("Config changed").click();
    await ui.confirm(/Recreate old\?[^]*env/, "Recreate");
    await ui.noRow("Config changed");
    assert.equal(await app.inside("old", "echo $WORD"), "new");

    const worktree = await app.berth("path", "old");
    await ui.rowAction(/^old/, "Stop", () => ui.row("oldstopped").isVisible());
    rmSync(worktree, { recursive: true });
    await ui.command("berth: Refresh");
    await ui.row("was deleted outside berth").waitFor();
    await ui.screenshot("broken");
    await ui.row("Recreate it").click();
    await ui.confirm("Recreate old?", "Recreate");
    await ui.row("oldrunning").waitFor();

    await app.inside("old", "echo kept >draft.txt");
    await ui.rowAction(/^old/, "Remove", () => ui.row(/^old/).isHidden());
    await ui.notice("Removed old. Set aside with it");
    await ui.command("berth: Restore a Removed Sandbox…");
    await ui.pick("restore?", "old");
    await ui.row(/^old(running|stopped)/).waitFor();
    assert.equal(await app.inside("old", "cat draft.txt"), "kept");
  },
};
