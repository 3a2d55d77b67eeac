// The status bar item. It shows only numbers, since its text renders icons.
import * as vscode from "vscode";
import type { Context } from "../context";
import { isActive } from "../project";
import { count, few, inert } from "../text";
import { Throttle } from "../throttle";

export function registerStatus(ctx: Context): void {
  const item = vscode.window.createStatusBarItem("status", vscode.StatusBarAlignment.Left);
  item.name = "berth";
  item.command = "berth.sandboxes.focus";
  const redraw = new Throttle(30, () => draw(ctx, item));
  ctx.own(item, ctx.events.changed.event(() => redraw.request()));
}

function draw({ projects, sandboxes }: Context, item: vscode.StatusBarItem): void {
  const down = projects.find(({ state }) => state === "lost" || state === "missing");
  const working = sandboxes.flatMap((sandbox) => sandbox.runs).filter(isActive).length;
  const alerts = sandboxes.reduce((total, { work }) => total + (work?.alerts?.length ?? 0), 0);
  const running = sandboxes.filter((sandbox) => sandbox.running).length;
  if (down) {
    item.text = `$(debug-disconnect) berth: ${down.state === "missing" ? "not found" : "reconnecting"}`;
    item.tooltip = inert(down.problem);
  } else {
    const state = working > 0 ? `$(loading~spin) berth: ${count(working, "agent")} at work` : `$(package) berth${running > 0 ? `: ${running} running` : ""}`;
    item.text = state + (alerts > 0 ? ` $(warning) ${count(alerts, "alert")}` : "");
    item.tooltip = ["Show the sandboxes", ...few(sandboxes.map(({ info }) => inert(`${info.name}: ${info.state}`)), 10)].join("\n");
  }
  item.backgroundColor = down || alerts > 0 ? new vscode.ThemeColor("statusBarItem.warningBackground") : undefined;
  if (projects.length > 0) item.show();
  else item.hide();
}
