"use strict";
// MLflow shows the page in a sandboxed frame, where the browser refuses to follow a link to a section.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.querySelector(link.hash).scrollIntoView();
  });
}
