// Wires the extension together. It displays and relays: what a sandbox does is the host's business.
import type * as vscode from "vscode";
import { registerCreate } from "./commands/create";
import { registerLanding } from "./commands/land";
import { registerLifecycle } from "./commands/lifecycle";
import { registerNetwork } from "./commands/network";
import { registerRemote } from "./commands/remote";
import { registerReview } from "./commands/review";
import { registerRuns } from "./commands/run";
import { registerSetup } from "./commands/setup";
import { registerTerminals } from "./commands/terminals";
import { Context } from "./context";
import { LiveFiles } from "./files/live";
import { FileVersions } from "./files/versions";
import { Notices } from "./notices";
import { registerReports } from "./reports";
import { Transcripts } from "./transcripts";
import { registerStatus } from "./view/status";
import { registerTree } from "./view/tree";

export function activate(extension: vscode.ExtensionContext): void {
  const ctx = new Context(extension);
  ctx.own(registerReports());
  new LiveFiles(ctx);
  new FileVersions(ctx);
  new Notices(ctx);
  registerTree(ctx);
  registerStatus(ctx);

  registerCreate(ctx);
  registerLifecycle(ctx);
  registerRuns(ctx, new Transcripts(ctx));
  registerReview(ctx);
  registerLanding(ctx);
  registerTerminals(ctx);
  registerRemote(ctx);
  registerNetwork(ctx);
  registerSetup(ctx);

  ctx.followFolders();
}
