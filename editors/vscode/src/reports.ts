// Read-only plain text, for what is too long for a notification.
import * as vscode from "vscode";
import { visible } from "./text";

const scheme = "berth-report";
const texts = new Map<string, string>();
let shown = 0;

export function registerReports(): vscode.Disposable {
  return vscode.Disposable.from(
    vscode.workspace.registerTextDocumentContentProvider(scheme, { provideTextDocumentContent: (uri) => texts.get(uri.query) ?? "" }),
    vscode.workspace.onDidCloseTextDocument(({ uri }) => uri.scheme === scheme && texts.delete(uri.query)),
  );
}

export async function showReport(title: string, text: string): Promise<void> {
  const query = `${Date.now()}-${++shown}`;
  texts.set(query, visible(text));
  await vscode.window.showTextDocument(vscode.Uri.from({ scheme, path: `/${title}.txt`, query }));
}
