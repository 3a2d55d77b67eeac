// The tabs that show a sandbox's files.
import * as vscode from "vscode";
import { isSandboxUri } from "./files/uri";
import type { Sandbox } from "./sandbox";

export function reviewTitle(sandbox: Sandbox): string {
  return `Changes in ${sandbox.name}`;
}

function tabsOf(sandbox: Sandbox): vscode.Tab[] {
  const belongs = (uri: vscode.Uri) => isSandboxUri(uri) && uri.authority === sandbox.id;
  return vscode.window.tabGroups.all
    .flatMap((group) => group.tabs)
    .filter(({ input, label }) => {
      if (input instanceof vscode.TabInputText) return belongs(input.uri);
      if (input instanceof vscode.TabInputTextDiff) return belongs(input.modified);
      // The editor's API has no type for a tab of many diffs.
      return label.startsWith(`${reviewTitle(sandbox)} (`) || label === reviewTitle(sandbox);
    });
}

/** Unsaved edits stay open. */
export async function closeTabs(sandbox: Sandbox): Promise<void> {
  await vscode.window.tabGroups.close(tabsOf(sandbox).filter(({ isDirty }) => !isDirty), true);
}

/** A tab in sight that failed to open does not try again by itself. */
export async function retryTabs(sandbox: Sandbox): Promise<void> {
  for (const { input, label, group, isPreview } of tabsOf(sandbox).filter(({ isActive }) => isActive)) {
    const options = { viewColumn: group.viewColumn, preview: isPreview, preserveFocus: true };
    if (input instanceof vscode.TabInputText) await vscode.commands.executeCommand("vscode.open", input.uri, options);
    if (input instanceof vscode.TabInputTextDiff) await vscode.commands.executeCommand("vscode.diff", input.original, input.modified, label, options);
  }
}
