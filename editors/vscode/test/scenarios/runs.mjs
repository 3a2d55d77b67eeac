import assert from "node:assert/strict";
import { eventually } from "../world.mjs";
import { created, giveTask } from "./steps.mjs";

export const runs = {
  async "an agent is cancelled, and runs on a prompt file and on the selection"({ ui, app }) {
    await created({ ui, app }, "work");
    await giveTask(ui, `echo waiting$((1+1)); while echo line >>busy.txt; do sleep 0.05; done`);
    await ui.output("waiting2");
    // Edits that never pause keep neither the view from following them, nor a click from working.
    await ui.row(/^busy\.txt\+(\d{3,}|[2-9]\d)/).click();
    await ui.editor("line");
    await ui.command("berth: Cancel the Agent");
    await ui.notice("sh in work was cancelled");
    assert.equal((await app.json("runs")).runs[0].status, "cancelled");

    app.write(".berth/prompt.md", "Do {{TASK}} on {{SOURCE_BRANCH}} after !`head -1 notes.txt`\n");
    await ui.command("berth: Run an Agent on a Prompt File…");
    await ui.pick("Which prompt file?", "prompt.md");
    await ui.answer("the value of TASK", "the dishes");
    await ui.pick("Which agent?", "cat");
    await ui.pick("Where should it work?", "work");
    await ui.output(/prompt: Do the dishes[^]*Do the dishes on berth\/work after one/);
    await ui.row("cat finished").waitFor();

    await ui.openFile("greet.py");
    await ui.editor("def greet");
    await ui.editors.locator(".view-lines", { hasText: "greet" }).click();
    await ui.page.keyboard.press("Control+a");
    await ui.command("berth: Run an Agent on the Selection…");
    await ui.answer("Give an agent the selection", "Explain");
    await ui.pick("Which agent?", "cat");
    await ui.output(/prompt: Explain[^]*Explain\s+From greet\.py, line 1:[^]*def greet/);
  },

  async "a sandbox's text is never a link, an icon or an escape"({ ui, app }) {
    await created({ ui, app }, "odd");
    const link = "[click](command:workbench.action.reloadWindow)";
    await app.inside("odd", `mkdir .zed; echo inside >'.zed/${link}'; echo >'$(bug) **b**.txt'`);
    await app.berth("run", "odd", "--detach", "--label", `$(zap) ${link}`, "--prompt", `printf '\\033[%dmred\\033[m \\033]0;TI%s\\007end\\n' 32 TLE; echo '${link}' >&2; exit 1`);
    for (const start of ["odd changed .zed", "sh in odd failed"]) {
      await ui.withNotice(new RegExp(`${start}.*\\[click\\]\\(command:`), async (notice) => {
        assert.equal(await notice.locator(".notification-list-item-message a").count(), 0);
      });
    }
    await ui.screenshot("hostile");
    await ui.notice("odd changed .zed", "Show File");
    await ui.editor("inside");
    await ui.notice("sh in odd failed", "Show Output");
    assert.doesNotMatch(await ui.output("red end"), /TITLE|32m/);
    await ui.sees(ui.rows("**b**"), "$(bug) **b**.txt");
    await ui.command("berth: Show an Agent's Output");
    await ui.sees(ui.picker, `$(zap) ${link}`);
    assert.equal(await ui.page.locator(".codicon-zap, .part.sidebar .codicon-bug").count(), 0);
    await ui.page.keyboard.press("Escape");
  },

  async "a question is shown as text, and a failed check with its output"({ ui, app }) {
    await created({ ui, app }, "ask");
    const result = JSON.stringify({ type: "result", subtype: "success", result: "Should I keep [it](command:x), or drop it?" });
    await app.inside("ask", `cat >mock-agent.sh <<'END'\necho '${result}'\nEND`);
    await giveTask(ui, "Tidy up", "mock");
    await ui.withNotice(/mock in ask asks: Should I keep \[it\]/, async (notice) => {
      assert.equal(await notice.locator(".notification-list-item-message a").count(), 0);
    });
    await ui.row("mock has a question").waitFor();
    await app.berth("run", "ask", "--detach", "--prompt", "echo work >file", "--check", "echo wrong$((2+3)); exit 7", "--max-fixes", "0");
    await ui.notice(/sh in ask failed: the check/, "Show Output");
    await ui.output(/check failed with 7[^]*wrong5/);
  },

  async "a refused login is answered in a terminal, and a conversation goes on"({ ui, app }) {
    await created({ ui, app }, "talk");
    const mock = `say() { printf '{"type":"result","subtype":"success","is_error":%s,"result":"%s","session_id":"0b0e6f5e-3c55-4b7e-9f0c-1d2a3b4c5d6e"}\\n' "$1" "$2"; }
      [ -e ~/.claude/.credentials.json ] || { say true "Not logged in · Please run /login"; exit 1; }
      case "$*" in *--resume*) cat >resumed.txt;; esac; say false Done`;
    await app.inside("talk", `cat >mock-agent.sh <<'END'\n${mock}\nEND`);
    await giveTask(ui, "Hello", "mock");
    await ui.notice(/mock in talk failed: .*Not logged in/, "Log In…");
    await ui.pick("Log in to mock", "Run its own login");
    await ui.terminal("paste the code:");
    await ui.typeInTerminal("1234");
    assert.match(await app.inside("talk", "f=~/.claude/.credentials.json; until [ -s $f ]; do sleep 0.05; done; cat $f"), /placeholder/);
    await eventually("the scratch sandbox to go", async () => !(await app.berth("ls")).includes("login-"));
    await ui.rowAction("mock failed", "Continue the Conversation", () => ui.picker.getByText("Continue with mock").isVisible());
    await ui.answer("Continue with mock in talk", "Go on");
    await ui.notice("mock in talk has finished");
    assert.match(await app.inside("talk", "cat resumed.txt"), /Go on/);
  },
};
