// Trust, the health of the setup, and the connection itself.
import * as vscode from "vscode";
import type { Context } from "../context";
import { notify } from "../dialogs";
import { perform } from "../perform";
import { showReport } from "../reports";
import { askForTrust } from "../trust";
import { projectOf } from "./target";

export function registerSetup(ctx: Context): void {
  ctx.command("trust", async (target) => {
    const project = await projectOf(ctx, target);
    await askForTrust(project);
    notify(ctx, "info", `Nothing in the config of ${project.folder.name} waits for your trust.`);
  });
  ctx.command("doctor", async (target) => {
    const { checks } = await perform(await projectOf(ctx, target), "Checking the setup", "host/doctor", {});
    const lines = checks.flatMap(({ status, name, detail, hint }) => [`${status.padEnd(8)}${name}: ${detail}`, ...(hint ? [`${"".padEnd(8)}${hint}`] : [])]);
    await showReport("berth setup", lines.join("\n"));
  });
  ctx.command("refresh", async () => {
    for (const project of ctx.projects) {
      if (project.state === "lost" || project.state === "missing") await project.connect();
      else project.refresh();
    }
    const missing = ctx.projects.find(({ state }) => state === "missing");
    if (missing) notify(ctx, "error", missing.problem, { "Open Settings": () => vscode.commands.executeCommand("workbench.action.openSettings", "berth.path") });
  });
  ctx.command("showLog", () => ctx.output.show(true));
}
