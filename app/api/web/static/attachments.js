// Images waiting to be sent: picked, pasted or dropped.

import { byId, el, setNotice } from "./dom.js";

const tray = byId("attachments");
const picker = byId("files");

export const attachedImages = () => [...tray.querySelectorAll("img")].map((image) => image.src);

export const clearImages = () => tray.replaceChildren();

export function attachImage(url) {
  const button = el("button", { type: "button", "aria-label": "Remove image" }, el("img", { src: url, alt: "" }));
  button.onclick = () => {
    button.remove();
    byId("prompt").focus();
  };
  tray.append(button);
}

function attachFiles(files) {
  const notice = byId("chat-notice");
  setNotice(notice, null);
  for (const file of files) {
    if (!file.type.startsWith("image/")) {
      setNotice(notice, `${file.name} is not an image.`);
      continue;
    }
    const reader = new FileReader();
    reader.onload = () => attachImage(reader.result);
    reader.onerror = () => setNotice(notice, `${file.name} cannot be read.`);
    reader.readAsDataURL(file);
  }
}

byId("attach").onclick = () => picker.click();
picker.onchange = () => {
  attachFiles(picker.files);
  picker.value = "";
};
byId("prompt").onpaste = (event) => attachFiles(event.clipboardData.files);
byId("chat").ondragover = (event) => event.preventDefault();
byId("chat").ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attachFiles(event.dataTransfer.files);
};
