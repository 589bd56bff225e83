# Writes reports.json: seeded data, with marginal means, contrasts, two-way clustered errors, drop1
# and a negative binomial's test from R. Run it in this folder. Needs emmeans, sandwich, MASS
# and jsonlite.
suppressMessages({library(emmeans); library(sandwich); library(MASS)})
set.seed(18)
n <- 150
d <- data.frame(g = sample(letters[1:4], n, TRUE, 4:1), h = sample(c("u", "v"), n, TRUE),
                x = round(rlnorm(n), 3), firm = sample(12, n, TRUE), year = sample(7, n, TRUE))
eta <- 0.4 * (d$g == "b") - 0.5 * (d$h == "v") * (d$g == "c") + 0.3 * log(d$x)
d$count <- rnbinom(n, mu = exp(1 + eta), size = 6)
d$size <- round(eta + rnorm(n) + rnorm(12)[d$firm], 3)
d$grade <- findInterval(2 * eta + rlogis(n), c(-1, 0, 1))
exact <- glm.control(1e-13, 100)
counts <- glm(count ~ g * h + log(x), poisson, d, control = exact)
sizes <- lm(size ~ g * x + h, d)
nb <- glm.nb(count ~ g * h + log(x), d, control = glm.control(1e-11, 200))
both <- function(contrasts, ...) unname(as.matrix(cbind(
  summary(contrasts, infer = TRUE, ...)[c("estimate", "SE", "p.value")],
  tail(as.list(confint(contrasts, ...)), 2))))
means <- function(grid) { s <- summary(grid); unname(as.matrix(s[tail(names(s), 5)][-3])) }
within <- emmeans(counts, ~ g | h, type = "response")
ordinal <- polr(factor(grade) ~ g + x, d, Hess = TRUE, control = list(reltol = 1e-14))
answers <- suppressMessages(list(
  count_means = means(within),
  count_pairs = both(pairs(emmeans(counts, ~ g | h))),
  count_holm = both(pairs(emmeans(counts, ~ g)), adjust = "holm"),
  size_means = means(emmeans(sizes, ~ g, at = list(x = 2))),
  size_pairs = both(pairs(emmeans(sizes, ~ g))),
  grade_pairs = both(pairs(emmeans(ordinal, ~ g))),
  grade_errors = unname(sqrt(diag(vcov(ordinal)))),
  grade_shares = unname(fitted(ordinal)[1:3, ]),
  two_way = unname(vcovCL(counts, ~ firm + year, type = "HC0")),
  two_way_plain = unname(vcovCL(counts, ~ firm + year, type = "HC0", cadjust = FALSE)),
  drop_aic = drop1(counts)$AIC[-1],
  alpha = c(1 / nb$theta, nb$SE.theta / nb$theta^2),
  against_poisson = pchisq(2 * c(logLik(nb) - logLik(counts)), 1, lower.tail = FALSE) / 2))
jsonlite::write_json(list(data = as.list(d), answers = answers), "reports.json", digits = NA)
