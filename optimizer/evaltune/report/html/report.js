// Shows one trial at a time. Without scripts, they all stand one below the other.
const stepper = document.querySelector(".stepper");
if (stepper) {
  const trials = [...stepper.querySelectorAll(".trial")];
  const links = [...stepper.querySelectorAll("ol a")];
  const list = stepper.querySelector("ol");
  const [previous, next] = stepper.querySelectorAll("button");
  let current = 0;

  const show = (index) => {
    if (!trials[index]) return;
    trials[current].classList.remove("shown");
    links[current].removeAttribute("aria-current");
    current = index;
    trials[index].classList.add("shown");
    links[index].setAttribute("aria-current", "step");
    previous.disabled = index === 0;
    next.disabled = index === trials.length - 1;
    const top = links[index].offsetTop;
    if (top < list.scrollTop || top > list.scrollTop + list.clientHeight - 40) {
      list.scrollTop = top - list.clientHeight / 2;
    }
  };
  const named = () => trials.findIndex((trial) => `#${trial.id}` === location.hash);

  stepper.classList.add("stepping");
  show(0);
  show(trials.findIndex((trial) => trial.matches(".lead")));
  show(trials.findIndex((trial) => trial.matches(".lead") && trial.querySelector(".diff")));
  show(named());
  previous.onclick = () => show(current - 1);
  next.onclick = () => show(current + 1);
  links.forEach((link, index) => {
    link.onclick = (click) => {
      click.preventDefault();
      show(index);
    };
  });
  stepper.onkeydown = (key) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key.key];
    if (step && !key.altKey && !key.metaKey) show(current + step);
  };
  addEventListener("hashchange", () => {
    if (named() < 0) return;
    show(named());
    stepper.scrollIntoView({ block: "center" });
  });
}
