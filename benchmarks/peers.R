# peers.R PEER FILE FORMULA FAMILY RUNS: prints the minimum CPU seconds of a fit, then its
# coefficients, then the name and value of each factor's first standard deviation.
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[2])
formula <- as.formula(arguments[3])
family <- arguments[4]
suppressMessages(library(arguments[1], character.only = TRUE))
fit_model <- function() {
  if (arguments[1] == "glmmTMB") return(glmmTMB(formula, data, family))
  if (family == "gaussian") lmer(formula, data, REML = FALSE) else glmer(formula, data, family, nAGQ = 25)
}
seconds <- Inf
for (run in seq_len(as.integer(arguments[5]))) {
  seconds <- min(seconds, sum(system.time(fit <- fit_model())[1:2]))
}
get_conditional <- function(components) if (arguments[1] == "glmmTMB") components$cond else components
sds <- sapply(get_conditional(VarCorr(fit)), function(covariance) sqrt(covariance[1, 1]))
cat(seconds, "\n", get_conditional(fixef(fit)), "\n", names(sds), "\n", sds, "\n")
