// The Sandboxes view.
import * as vscode from "vscode";
import type { Context } from "../context";
import { isActive } from "../project";
import { count } from "../text";
import { Throttle } from "../throttle";
import { itemOf } from "./items";
import { rowsBelow, topRows, type Row } from "./rows";

export function registerTree(ctx: Context): void {
  const changed = new vscode.EventEmitter<undefined>();
  const view = vscode.window.createTreeView<Row>("berth.sandboxes", {
    treeDataProvider: { onDidChangeTreeData: changed.event, getTreeItem: itemOf, getChildren: (row) => (row ? rowsBelow(row) : topRows(ctx.projects)) },
  });
  const redraw = new Throttle(30, () => {
    const working = ctx.sandboxes.flatMap((sandbox) => sandbox.runs).filter(isActive).length;
    view.badge = { value: working, tooltip: `${count(working, "agent")} at work` };
    void vscode.commands.executeCommand("setContext", "berth.state", welcomeState(ctx));
    changed.fire(undefined);
  });
  ctx.own(view, ctx.events.changed.event(() => redraw.request()));
}

/** Chooses among the welcome views in package.json. */
function welcomeState({ projects }: Context): string {
  if (!vscode.workspace.isTrusted) return "untrusted";
  if (projects.length === 0) return "noFolder";
  return ["missing", "connecting"].find((state) => projects.some((project) => project.state === state)) ?? "ready";
}
