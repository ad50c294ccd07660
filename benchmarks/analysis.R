# analysis.R PEER FILE FORMULA FAMILY: prints the minimum CPU seconds of a fit or of lme4's confint.
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[2])
formula <- as.formula(arguments[3])
time_fastest_run <- function(call, run_count) min(replicate(run_count, sum(system.time(call())[1:2])))
if (arguments[1] == "glmmTMB") {
  cat(time_fastest_run(function() glmmTMB::glmmTMB(formula, data, glmmTMB::nbinom2), 4))
} else if (arguments[1] == "clmm") {
  library(ordinal)
  data$rating <- ordered(data$rating)
  data$judge <- factor(data$judge)
  cat(time_fastest_run(function() clmm(formula, data = data, nAGQ = 25), 4))
} else {
  library(lme4)
  is_gaussian <- arguments[4] == "gaussian"
  control <- glmerControl(tolPwrss = 1e-11)  # with the default, confint fails on toenail
  fit <- if (is_gaussian) lmer(formula, data, REML = FALSE) else glmer(formula, data, binomial, control)
  cat(time_fastest_run(function() confint(fit, quiet = TRUE), if (is_gaussian) 3 else 1))
}
