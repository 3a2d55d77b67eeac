// The Sandboxes view.
import * as vscode from "vscode";
import type { Context } from "../context";
import { isActive, type Project } from "../project";
import type { Sandbox } from "../sandbox";
import { count } from "../text";
import { Throttle } from "../throttle";
import { Clicks } from "./clicks";
import { itemOf } from "./items";
import { rowOf, rowsBelow, topRows, type Row } from "./rows";

/** The editor puts a redraw off until it has heard of no change for 200 ms, which a busy agent could keep up for ever. */
const redrawMs = 250;

export function registerTree(ctx: Context): void {
  const changed = new vscode.EventEmitter<Row[] | undefined>();
  const clicks = new Clicks();
  const view = vscode.window.createTreeView<Row>("berth.sandboxes", {
    treeDataProvider: {
      onDidChangeTreeData: changed.event,
      getTreeItem: (row) => itemOf(row, clicks),
      getChildren: (row) => (row ? rowsBelow(row) : topRows(ctx.projects)),
    },
  });

  // A redraw takes the hover and the buttons from a row, so only what has changed gets one.
  const drawn = new WeakMap<object, string>();
  function differs(owner: object, facts: unknown): boolean {
    const [before, now] = [drawn.get(owner), JSON.stringify(facts)];
    drawn.set(owner, now);
    return before !== now;
  }

  const redraw = new Throttle(redrawMs, () => {
    const working = ctx.sandboxes.flatMap((sandbox) => sandbox.runs).filter(isActive).length;
    view.badge = { value: working, tooltip: `${count(working, "agent")} at work` };
    void vscode.commands.executeCommand("setContext", "berth.state", welcomeState(ctx));
    const stale = ctx.sandboxes.filter((sandbox) => differs(sandbox, factsOf(sandbox)));
    if (differs(view, ctx.projects.map(outlineOf))) {
      clicks.redrawing("");
      changed.fire(undefined);
    } else if (stale.length > 0) {
      for (const { id } of stale) clicks.redrawing(id);
      changed.fire(stale.map(rowOf));
    }
  });
  ctx.own(view, clicks, ctx.events.changed.event(() => redraw.request()));
}

function outlineOf({ folder, state, problem, needsTrust, sandboxes }: Project): unknown {
  return [folder.uri.path, state, problem, needsTrust, [...sandboxes.values()].map(({ id, info }) => [id, info.state === "creating"])];
}

function factsOf({ info, work, workProblem, blocked, runs, layout }: Sandbox): unknown {
  return [{ ...info, lastUsedAt: "" }, work, workProblem, blocked.map(({ host, port, reason }) => [host, port, reason]), runs, layout];
}

/** Chooses among the welcome views in package.json. */
function welcomeState({ projects }: Context): string {
  if (!vscode.workspace.isTrusted) return "untrusted";
  if (projects.length === 0) return "noFolder";
  return ["missing", "connecting"].find((state) => projects.some((project) => project.state === state)) ?? "ready";
}
