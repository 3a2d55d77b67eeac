// Opens a sandbox as a remote machine, through whichever extension speaks SSH for this editor.
import * as vscode from "vscode";
import type { Context } from "../context";
import { confirm, notify } from "../dialogs";
import { perform } from "../perform";
import type { SSHTargetResult } from "../protocol";
import { sandboxOf } from "./target";

export function registerRemote(ctx: Context): void {
  ctx.command("openRemote", async (target) => {
    const { project, id, name } = await sandboxOf(ctx, target, "open as a remote");
    const ssh = await perform(project, `Preparing ${name}`, "ssh/target", { sandbox: id });
    if (!hasSshExtension()) {
      explainMissing(ctx, ssh);
      return;
    }
    const lines = [
      "A remote window trusts the remote side: through it, the sandbox can run commands on your machine. Review only reads files.",
      ...(ssh.installed ? [] : ["", "This adds one Include line to ~/.ssh/config, by which the editor finds sandboxes."]),
    ];
    await confirm("warning", `Open ${name} in a remote window?`, lines, "Open");
    if (!ssh.installed) await project.request("ssh/install", {});
    const folder = vscode.Uri.from({ scheme: "vscode-remote", authority: `ssh-remote+${ssh.host}`, path: ssh.workspace });
    project.log(`opening ${folder.toString(true)}`);
    await vscode.commands.executeCommand("vscode.openFolder", folder, { forceNewWindow: true });
  });
}

/** Each fork has its own, under another name. */
function hasSshExtension(): boolean {
  return vscode.extensions.all.some(({ packageJSON }) => (packageJSON as { activationEvents?: string[] }).activationEvents?.includes("onResolveRemoteAuthority:ssh-remote"));
}

function explainMissing(ctx: Context, ssh: SSHTargetResult): void {
  const local = vscode.env.remoteName === undefined;
  const why = local ? "A remote window needs the Remote - SSH extension." : "A remote window needs Remote - SSH in a desktop editor on the machine that runs berth.";
  const quoted = (word: string) => `'${word.replaceAll("'", `'\\''`)}'`;
  notify(ctx, "warning", why, {
    "Find the Extension": local && (() => vscode.commands.executeCommand("workbench.extensions.search", "remote ssh")),
    "Copy SSH Command": () => vscode.env.clipboard.writeText(`ssh -F ${quoted(ssh.configFile)} ${quoted(ssh.host)}`),
  });
}
